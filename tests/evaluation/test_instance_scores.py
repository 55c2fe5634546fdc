"""Instance metrics, against worked examples and a reference implementation built on sets."""

import json
from itertools import pairwise

import numpy as np
import pytest
from pytest import approx

from occ4d.errors import Occ4dError
from occ4d.evaluation import bootstrap, window_metric
from occ4d.evaluation.instance.metric import InstanceMetric
from occ4d.evaluation.instance.overlaps import compute_shape_consistency
from occ4d.instances import Instances, Masks

SHAPE = (40, 30, 6)
A, B, C, NONE = range(10), range(100, 110), range(200, 210), range(0)


def build_instances(tracks, scores=None, centres=None, history=0):
    """Build instances. Each track is a mask for each of three frames, or one stationary range."""
    tracks = [[t] * 3 if isinstance(t, range) else t for t in tracks]
    masks = [[range(500, 520)] * history + [sorted(mask) for mask in track] for track in tracks]
    count = len(tracks)
    points = np.full((count, history + 3, 3), 99, np.float32)
    points[:, history] = 0 if centres is None else np.reshape(centres, (count, 3))
    scores = np.ones(count, np.float32) if scores is None else np.float32(scores)
    return Instances(np.arange(count), scores, points, Masks.from_voxel_lists(masks, history + 3))


def build_window(truth, predicted, scores=None, boxed=None, centres=(None, None), **fields):
    if boxed is not None:
        fields["gt_boxed"] = build_instances(boxed, history=1).masks
    return dict(
        gt_instances=build_instances(truth, centres=centres[0], history=1),
        pred_instances=build_instances(predicted, scores, centres[1]),
        **fields,
    )


def feed_metric(samples):
    metric = InstanceMetric()
    metric.dataset_meta = dict(grid=dict(shape=SHAPE), history=2, future=2, frame_period=0.5)
    metric.process(None, samples)
    return metric


def compute_report(*samples):
    metric = feed_metric(samples)
    metric.evaluate(len(samples))
    return json.loads(json.dumps(metric.report, allow_nan=False))


def compute_scores(*samples):
    return tuple(compute_report(*samples)["scores"].values())


def test_a_duplicate_is_a_false_positive_but_no_extra_voxels():
    lightrocc, cam4docc = compute_scores(build_window([A, B], [A, A, B], [0.9, 0.8, 0.7]))
    assert lightrocc["AP"]["avg"] == approx(100 * (1 + 2 / 3) / 2)
    assert lightrocc["IoU"]["avg"] == 100
    assert cam4docc["VPQ"] == approx(100 * 2 / 2.5)


def test_a_miss_counts_only_in_its_frame():
    lightrocc, cam4docc = compute_scores(build_window([A, B], [A, [B, B, NONE]]))
    assert lightrocc["AP"] == approx({"cur": 100, "fut": 75, "avg": 250 / 3, "0.5s": 100, "1s": 50})
    assert cam4docc["IoU"] == {"cur": 100, "0.5s": 100, "1s": 75, "fut": 75, "weighted": 87.5}


def test_an_overlap_must_exceed_the_threshold():
    lightrocc, cam4docc = compute_scores(build_window([A], [range(2)]))
    assert (lightrocc["AP"]["avg"], cam4docc["VPQ"]) == (approx(100 / 3), 0)


def test_a_swap_of_identities_costs_vpq_once():
    lightrocc, cam4docc = compute_scores(build_window([A, B], [[A, B, B], [B, A, A]]))
    assert (lightrocc["AP"]["avg"], cam4docc["VPQ"]) == (100, approx(100 * 4 / 6))


@pytest.mark.parametrize("predicted", [[A, C], [C, A]])
def test_tied_confidences_are_one_operating_point(predicted):
    assert compute_scores(build_window([A, B], predicted))[0]["AP"]["avg"] == 25


def test_the_protocols_weigh_windows_differently():
    lightrocc, cam4docc = compute_scores(build_window([A], [A]), build_window([range(90)], []))
    assert (lightrocc["IoU"]["avg"], cam4docc["IoU"]["fut"]) == (50, approx(10))


def test_bbox_aware_ignores_only_boxed_voxels_without_a_label():
    truth, predicted = [A, range(10, 15)], [range(60), range(20, 30)]
    result = compute_report(build_window(truth, predicted, [0.9, 1], boxed=[range(5, 55)]))
    lightrocc, cam4docc = result["scores"].values()
    assert result["bbox_aware"] and not compute_report(build_window(truth, predicted))["bbox_aware"]
    assert (lightrocc["IoU"]["avg"], lightrocc["AP"]["avg"]) == (75, 50)
    assert cam4docc["VPQ"] == approx(100 * 0.5 / 1.5)


def test_centres_are_ranked_over_queries_and_recalled_by_instances():
    truth = [(0, 0, 0), (10, 0, 0), (20, 0, 0)]  # the last has no mask, so is no label
    predicted = [(0, 0.9, 0), (10, 0, 1.1)]
    queries = dict(
        scores=np.float32([0.9, 0.8, 0.7, 0.6, 0.5]),
        centres=np.float32([(20, 0, 0), (0, 0, 0), (0, 0, 0), (30, 0, 0), (10, 0, 0)]),
    )
    sample = build_window([A, B, [NONE, C, C]], [A, B], [0.9, 0.8], centres=(truth, predicted))
    for fields, expected in (({}, 50), (dict(pred_queries=queries), 25)):
        lightrocc, _ = compute_scores(sample | fields)
        assert (lightrocc["AP_ctr"], lightrocc["Recall_loc"]) == (expected, 50)


def test_windows_without_objects_are_harmless():
    full, empty = build_window([A, B], [A, C], [0.8, 0.9]), build_window([], [])
    for expected, actual in zip(compute_scores(full), compute_scores(empty, full), strict=True):
        assert actual == expected | dict(windows=2)
    for lightrocc, cam4docc in (compute_scores(empty), compute_scores()):
        assert {
            *lightrocc["IoU"].values(),
            *lightrocc["AP"].values(),
            lightrocc["TSC"],
            cam4docc["VPQ"],
        } == {None}
    assert np.isnan(list(feed_metric([empty]).evaluate(1).values())).all()


def test_incompatible_samples_are_rejected():
    with pytest.raises(Occ4dError, match="`pred_instances` has 4 frames, not 3"):
        feed_metric([build_window([A], []) | dict(pred_instances=build_instances([A], history=1))])
    with pytest.raises(Occ4dError, match="gt_boxed"):
        compute_report(build_window([A], [A]), build_window([A], [A], boxed=[]))


def build_block(*size):
    return np.argwhere(np.ones(size))


def compute_tsc(*clouds):
    track = [np.sort(np.ravel_multi_index(cloud.T, SHAPE)) for cloud in clouds]
    return compute_shape_consistency(Masks.from_voxel_lists([track], len(track)), SHAPE).tolist()


ASYMMETRIC_SHAPE = np.array(
    [p for p in build_block(12, 6, 3) if p[0] < 7 or (p[1] < 4 and p[2] < 2)]
)


@pytest.mark.parametrize(
    "cloud", [ASYMMETRIC_SHAPE, build_block(8, 4, 2), build_block(4, 4, 4), build_block(1, 1, 1)]
)
def test_tsc_ignores_translation_and_quarter_turns(cloud):
    x, y, z = cloud.T
    left, right = np.stack([20 - y, x, z], 1), np.stack([y, 20 - x, z + 1], 1)
    assert compute_tsc(cloud, cloud + np.array([17, 5, 2]), left, cloud, right) == [1]


def test_tsc_follows_a_gradual_turn():
    points = build_block(*SHAPE)
    ahead = (points[:, 0] - 20) + 1j * (points[:, 1] - 15)
    turned = [ahead * np.exp(1j * angle) for angle in (0.2, 0.8, 1.4, 2.0)]
    clouds = [points[(abs(t.real) < 12) & (abs(t.imag) < 5) & (points[:, 2] < 3)] for t in turned]
    assert compute_tsc(*clouds)[0] > 0.7  # rounding leaves holes


def test_tsc_detects_a_change_of_shape_and_skips_gaps():
    short, long, empty = build_block(7, 3, 1), build_block(9, 3, 1), build_block(0, 0, 0)
    assert compute_tsc(short, long, long, empty, short) == [approx((7 / 9 + 1) / 2)]
    assert compute_tsc(short, empty, short) == []


def test_tsc_keeps_axes_of_nearly_equal_variance_in_place():
    square = build_block(9, 9, 1) + np.array([1, 1, 0])
    wider = np.concatenate([square, [(5, 0, 0), (5, 10, 0)]])
    longer = wider[:, [1, 0, 2]]
    assert compute_tsc(wider, longer) == [approx(81 / 85)]


def test_tsc_equals_a_reference():
    rng = np.random.default_rng(0)
    clouds = [p[rng.random(len(p)) < 0.7] for p in [build_block(14, 9, 6)] * 4]
    axes, cells = np.eye(3)[:, ::-1], []
    for cloud in clouds:
        eigenvectors = np.linalg.eigh(np.cov(cloud.T))[1]
        axes = eigenvectors * np.sign((eigenvectors * axes).sum(0))
        cells.append({tuple(p) for p in np.rint((cloud - cloud.mean(0)) @ axes)})
    assert compute_tsc(*clouds) == [
        approx(np.mean([compute_iou(a, b) for a, b in pairwise(cells)]))
    ]


def generate_tracks(rng):
    def generate_mask(start):
        voxels = start + rng.integers(8) + np.flatnonzero(rng.random(rng.integers(5, 40)) < 0.8)
        return set(voxels.tolist()) if rng.random() < 0.8 else set()

    return [
        [generate_mask(start) for _ in range(3)] for start in rng.integers(80, size=rng.integers(6))
    ]


def generate_cases(seed, boxed=False):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        truth, predicted = generate_tracks(rng), generate_tracks(rng)
        scores = rng.integers(1, 5, len(predicted)) / 4
        yield truth, predicted, scores, generate_tracks(rng) if boxed else None


def compute_iou(a, b):
    return len(a & b) / max(len(a | b), 1)


def score_reference_window(truth, predicted, scores, boxed):
    """Return each frame's voxel counts, label count and (threshold, score, hit) records, and the
    VPQ.
    """
    frames, tables, last = [], [], {}
    for t in range(3):
        labels = {g: track[t] for g, track in enumerate(truth) if track[t]}
        foreground = set().union(*labels.values())
        ignored = set().union(*(box[t] for box in boxed or [])) - foreground
        masks = {p: track[t] - ignored for p, track in enumerate(predicted) if track[t] - ignored}
        merged = set().union(*masks.values())
        table = {(p, g): compute_iou(masks[p], labels[g]) for p in masks for g in labels}
        records = []
        for threshold in (0.1, 0.2, 0.3):
            hits = match_greedily(
                table, threshold, {k: (scores[k[0]], v) for k, v in table.items()}
            )
            records += [(threshold, scores[p], p in hits) for p in masks]
        frames.append((len(merged & foreground), len(merged | foreground), len(labels), records))
        tables.append((table, len(masks), len(labels)))
    quality = tp = fp = fn = 0
    for table, masks, labels in tables:
        priority = {k: (v, sum(other.get(k, 0) for other, *_ in tables)) for k, v in table.items()}
        hits = match_greedily(table, 0.2, priority)
        good = [table[p, g] for p, g in hits.items() if last.get(g, p) == p]
        last |= {g: p for p, g in hits.items()}
        quality, tp = quality + sum(good), tp + len(good)
        fp, fn = fp + masks - len(good), fn + labels - len(good)
    return frames, quality / max(tp + fp / 2 + fn / 2, 1) if tp + fp + fn else np.nan


def match_greedily(table, threshold, priority):
    hits = {}
    while free := [
        (p, g)
        for p, g in table
        if table[p, g] > threshold and p not in hits and g not in hits.values()
    ]:
        hits.update([max(free, key=priority.get)])
    return hits


def compute_reference_ap(frames, threshold):
    records = [(s, hit) for frame in frames for at, s, hit in frame[3] if at == threshold]
    kept = [[hit for s, hit in records if s >= cut] for cut, _ in records]
    labels = sum(frame[2] for frame in frames)
    best = [max([np.mean(k) for k in kept if sum(k) > n], default=0) for n in range(labels)]
    return np.mean(best)


@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_a_reference(seed, boxed):
    cases = list(generate_cases(seed, boxed))
    lightrocc, cam4docc = compute_scores(*(build_window(*case) for case in cases))
    windows, vpqs = zip(*(score_reference_window(*case) for case in cases), strict=True)
    counts = np.array([[frame[:2] for frame in frames] for frames in windows])
    *steps, pooled = (
        100 * np.mean([intersection / union for intersection, union in part if union])
        for part in (*counts.swapaxes(0, 1), counts[:, 1:].sum(1))
    )
    assert [lightrocc["IoU"][k] for k in ("cur", "fut", "avg", "fut_pooled")] == approx(
        [steps[0], np.mean(steps[1:]), np.mean(steps), pooled]
    )
    for t, key in enumerate(["cur", "0.5s", "1s"]):
        ap = [
            compute_reference_ap([frames[t] for frames in windows], threshold)
            for threshold in (0.1, 0.2, 0.3)
        ]
        assert lightrocc["AP"][key] == approx(100 * np.mean(ap))
        intersection, union = counts[:, min(t, 1) : t + 1].sum((0, 1))
        assert cam4docc["IoU"][key] == approx(100 * intersection / union)
    assert cam4docc["VPQ"] == approx(100 * np.nanmean(vpqs))


def test_labels_score_100_however_they_overlap():
    coinciding = [[A, A, NONE], [A, A, B], [A, C, C], A, A]
    for truth in [coinciding, *(case[0] for case in generate_cases(0) if case[0])]:
        lightrocc, cam4docc = compute_scores(build_window(truth, truth[::-1]))
        values = {*lightrocc["IoU"].values(), *lightrocc["AP"].values(), *cam4docc["IoU"].values()}
        assert values | {cam4docc["VPQ"]} <= {100, None} and lightrocc["AP"]["avg"] == 100


def test_intervals_equal_those_of_rescoring_each_resample(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 40)
    # Some resamples contain no label.
    cases = [*generate_cases(1), ([], [[set(A)] * 3], [0.5], None)]
    names = ["c"] * 7 + ["a"] * 5 + ["b"]
    lightrocc, cam4docc = compute_scores(
        *(build_window(*c, scene=n) for c, n in zip(cases, names, strict=True))
    )
    windows = [score_reference_window(*case)[0] for case in cases]
    values = []
    for draws in bootstrap.sample_scene_counts(3).astype(int):
        drawn = [
            w for w, n in zip(windows, names, strict=True) for _ in range(draws["abc".index(n)])
        ]
        steps = list(zip(*drawn, strict=True))
        labelled = [step for step in steps if any(frame[2] for frame in step)]
        ap = [
            compute_reference_ap(step, threshold)
            for step in labelled
            for threshold in (0.1, 0.2, 0.3)
        ]
        mean_iou = np.mean([np.mean([f[0] / f[1] for f in step if f[1]]) for step in steps])
        intersection, union = np.sum([frame[:2] for step in steps[1:] for frame in step], axis=0)
        values.append([mean_iou, np.mean(ap or np.nan), intersection / union])
    assert np.isnan(values).any() and lightrocc["scenes"] == cam4docc["scenes"] == 3
    actual = [
        lightrocc["interval"]["IoU"],
        lightrocc["interval"]["AP"],
        cam4docc["interval"]["IoU"],
    ]
    np.testing.assert_allclose(actual, 100 * np.nanquantile(values, [0.025, 0.975], axis=0).T)


def test_one_scene_gives_no_interval():
    lightrocc, cam4docc = compute_scores(
        *(build_window(*case, scene="a") for case in generate_cases(0))
    )
    assert (lightrocc["interval"], cam4docc["interval"]) == (
        dict(IoU=None, AP=None),
        dict(IoU=None),
    )


def test_order_and_ranks_change_nothing(monkeypatch):
    samples = [
        build_window(*case, scene="cafbed"[n // 2]) for n, case in enumerate(generate_cases(5))
    ]
    samples = [dict(sample, frame=frame) for frame, sample in enumerate(samples)]
    expected = compute_report(*samples)
    ranks = [
        (other.buffer, other.spans) for other in (feed_metric(samples[:7][::-1]), feed_metric([]))
    ]
    monkeypatch.setattr(window_metric, "all_gather_object", lambda first: [first, *ranks])
    metric = feed_metric(samples[5:][::-1])  # two windows are on two ranks
    headline = metric.evaluate(len(samples))
    assert metric.report == expected and not metric.buffer
    assert headline["lightrocc/AP"] == expected["scores"]["lightrocc"]["AP"]["avg"]
