import json

import numpy as np
import pytest
import torch

from occ4d.commands.test import evaluate
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.errors import Occ4dError
from occ4d.evaluation.counts import count_voxels
from occ4d.evaluation.protocols import PROTOCOLS
from occ4d.evaluation.semantic.metric import OccupancyMetric
from occ4d.reporting.tables import format_score_table
from tests.support.small import (
    build_batch,
    build_pose,
    build_pose_record,
    build_small_model,
    generate_drive,
    write_config,
    write_root,
)

META = dict(
    classes=("car", "bus", "tree", "free"),
    movable=("car", "bus"),
    history=4,
    future=6,
    frame_period=0.5,
)
CAR, BUS, TREE, FREE = range(4)


def build_grids(*frames):
    return torch.tensor(frames, dtype=torch.uint8)[..., None, None]


def build_static_sample(truth, prediction, frames=6, **fields):
    return dict(
        gt_future=build_grids(*[truth] * frames),
        pred_future=build_grids(*[prediction] * frames),
        **fields,
    )


def score_samples(*samples, meta=META, **options):
    metric = OccupancyMetric(**options)
    metric.dataset_meta = meta
    for frame, sample in enumerate(samples, 9):
        metric.process(None, [{"scene": "a", "frame": frame, "unbroken": (9, 30)} | sample])
    return metric.evaluate(len(samples)), metric.report


def test_protocols_by_hand():
    truth = [CAR, CAR, TREE, FREE, FREE]
    wrong = [CAR, BUS, FREE, CAR, FREE]  # car 1/3, tree 0, occupied 2/4; no bus in the labels
    sample = dict(
        gt_future=build_grids(*[truth] * 6),
        pred_future=build_grids(truth, truth, *[truth, wrong] * 2),
    )
    logged, report = score_samples(sample)
    strict, gast = report["scores"]["strict"], report["scores"]["gast"]
    assert strict["mIoU"] == pytest.approx(
        {"1s": 100, "2s": 100 / 6, "3s": 100 / 6, "avg": 400 / 9}
    )
    assert strict["IoU"] == pytest.approx({"1s": 100, "2s": 50, "3s": 50, "avg": 200 / 3})
    assert strict["per_class"]["bus"]["avg"] is None
    assert (strict["mIoU_movable"]["2s"], strict["mIoU_static"]["2s"]) == pytest.approx(
        (100 / 3, 0)
    )
    # Pooled with a right frame: car 3/5, tree 1/2. Over all six: car 10/14, tree 4/6.
    assert gast["mIoU"]["1s"] == pytest.approx(200 / 3)
    assert gast["mIoU"]["2s"] == pytest.approx(100 * (3 / 5 + 1 / 2) / 3)
    assert gast["mIoU"]["avg"] == pytest.approx(100 * (10 / 14 + 4 / 6) / 3)
    assert gast["IoU"]["avg"] == pytest.approx(100 * 16 / 20)
    # OccWorld scores the absent bus as 100 %. I²-World skips it, and the missed tree too.
    assert report["scores"]["occworld"]["mIoU"]["2s"] == pytest.approx(100 * (1 / 3 + 1) / 3)
    for name in ("i2world", "geniedrive"):
        assert report["scores"][name]["mIoU"]["2s"] == pytest.approx(100 / 3)
    assert "dome" not in report["scores"]  # this isn't a scene's first window
    assert report["per_frame"]["IoU"] == [100, 100, 100, 50, 100, 50]
    assert logged["strict/mIoU"] == strict["mIoU"]["avg"]


def test_counts_are_summed_over_windows_before_dividing():
    big, small = (
        build_static_sample([CAR] * 3, [CAR] * 3),
        build_static_sample([CAR, FREE, FREE], [FREE] * 3),
    )
    strict = score_samples(big, small)[1]["scores"]["strict"]
    assert (strict["windows"], strict["mIoU"]["avg"]) == (2, 75)


def test_voxel_counts_match_plain_numpy():
    rng = np.random.default_rng(0)
    shape = (2, 11, 13, 5)  # no multiple of the kernel's block
    truth, prediction = (
        np.where(rng.random(shape) < 0.03, rng.integers(0, 3, shape), FREE).astype(np.uint8)
        for _ in range(2)
    )
    prediction[:, :6] = truth[:, :6]
    for observed in (None, rng.random(shape) < 0.5):
        counts = count_voxels(truth, prediction, 4, observed)
        for column, classes in enumerate([[CAR], [BUS], [TREE], [CAR, BUS, TREE]]):
            in_truth, in_prediction = (np.isin(labels, classes) for labels in (truth, prediction))
            kept = True if observed is None else observed
            plain = [
                (which & kept).sum((1, 2, 3))
                for which in (in_truth & in_prediction, in_truth, in_prediction)
            ]
            np.testing.assert_array_equal(counts[..., column].T, plain)
    with pytest.raises(Occ4dError, match="outside 0 to 3"):
        count_voxels(truth, prediction + 1, 4)


def test_only_classes_that_a_data_set_labels_enter_a_mean():
    report = score_samples(
        build_static_sample([CAR, TREE], [CAR, BUS]), meta=META | dict(labelled=("car", "tree"))
    )[1]
    assert [report["scores"][name]["mIoU"]["avg"] for name in ("gast", "occworld")] == [50, 50]


def test_horizons_are_labelled_in_true_seconds():
    report = score_samples(build_static_sample([CAR], [CAR]), meta=META | dict(frame_period=0.1))[1]
    assert list(report["scores"]["strict"]["IoU"]) == ["0.2s", "0.4s", "0.6s", "avg"]
    sample = build_static_sample([CAR], [CAR], 16, frame=3, unbroken=(3, 16))
    sample["pred_future"][15] = FREE
    scores = score_samples(sample, meta=META | dict(future=16))[1]["scores"]
    assert list(scores) == ["strict-8s", "dome-8s"]
    assert scores["dome-8s"]["IoU"] == {f"{s}s": 100 for s in range(1, 8)} | {"8s": 0, "avg": 87.5}


def test_the_interval_resamples_entire_scenes():
    right, wrong = build_static_sample([CAR], [CAR]), build_static_sample([CAR], [FREE])
    # With one scene wrong in two, a quarter of the draws has it twice and a quarter not at all.
    two = score_samples(*[right] * 50, *[wrong | dict(scene="b")] * 50)[1]["scores"]["strict"]
    assert (two["scenes"], two["interval"]) == (2, dict(mIoU=[0, 100], IoU=[0, 100]))
    many = [(right if scene % 2 else wrong) | dict(scene=str(scene)) for scene in range(100)]
    low, high = score_samples(*many)[1]["scores"]["strict"]["interval"]["IoU"]
    assert (low, high) == pytest.approx((40, 60), abs=1.1)  # binomial: 50 ± 1.96 · 5
    assert score_samples(*many[::-1])[1]["scores"] == score_samples(*many)[1]["scores"]
    assert score_samples(right, wrong)[1]["scores"]["strict"]["interval"]["IoU"] is None


def test_reconstruction_and_ego_error_by_hand():
    sample = build_static_sample([CAR], [CAR])
    sample |= dict(
        gt_past=build_grids([CAR, TREE], [CAR, FREE]),
        pred_past=build_grids([CAR, TREE], [BUS, FREE]),
    )
    sample["gt_poses"] = torch.eye(4).expand(6, 4, 4)
    sample["pred_poses"] = torch.tensor(
        np.stack([build_pose(0.3 * k, 0.4 * k, 9) for k in range(1, 7)])
    )
    report = score_samples(sample, sample)[1]
    assert report["reconstruction"] == dict(mIoU=75, IoU=100)
    assert report["ego_l2"] == pytest.approx({"1s": 1, "2s": 2, "3s": 3, "avg": 2})
    averaged = report["scores"]["occworld"]["L2"]["stp3"]
    assert averaged == pytest.approx({"1s": 0.75, "2s": 1.25, "3s": 1.75, "avg": 1.25})
    assert "collision" not in report["scores"]["strict"]  # there are no boxes


def test_collisions_that_the_true_path_also_has_do_not_count():
    sample = build_static_sample([CAR], [CAR])
    sample["gt_poses"] = torch.tensor(np.stack([build_pose(x=4 * k) for k in range(1, 7)]))
    sample["pred_poses"] = torch.tensor(np.stack([build_pose(x=4 * k, y=k) for k in range(1, 7)]))
    on_both, on_predicted = [0, 5, 0, 0, 4, 2], [3, 17, 4, 0, 4, 2]
    crash, clear = (
        sample | dict(gt_footprints=np.array(b)) for b in ([on_both, on_predicted], [on_both])
    )
    rates = score_samples(crash, clear, meta=META | dict(lidar=(1, 0, 2)))[1]["scores"]["strict"][
        "collision"
    ]
    assert rates["uniad"] == pytest.approx({"1s": 0, "2s": 50, "3s": 0, "avg": 50 / 3})
    assert rates["stp3"] == pytest.approx({"1s": 0, "2s": 50 / 4, "3s": 50 / 6, "avg": 125 / 18})


def test_other_windows_need_a_custom_protocol():
    sample, meta = build_static_sample([CAR], [CAR], 1), META | dict(future=1)
    with pytest.raises(Occ4dError, match=r"4 \+ 6 frames, not 4 \+ 1"):
        score_samples(sample, meta=meta)
    custom = dict(name="next", history=4, future=1, horizons={"soon": [1]})
    logged, report = score_samples(sample, meta=meta, protocols=[custom])
    assert logged == {"next/mIoU": 100, "next/IoU": 100}
    assert list(report["scores"]["next"]["IoU"]) == ["soon", "avg"]
    renamed = score_samples(
        build_static_sample([CAR], [CAR]),
        protocols=[custom | dict(name="strict", future=6), "gast"],
    )[1]
    assert ["definition" in scores for scores in renamed["scores"].values()] == [True, False]
    for wrong, message in (dict(horizons=[[0]]), "from 1 to 1"), (dict(average="sum"), "average"):
        with pytest.raises(Occ4dError, match=message):
            OccupancyMetric([custom | wrong])
    # A model that looks at five frames has no forecast for a scene's first strict window.
    longer = score_samples(build_static_sample([CAR], [CAR]), meta=META | dict(history=5))[1]
    assert list(longer["scores"]) == ["occworld", "i2world"]


def write_val_index(root, lengths):
    """Write the index of a val split, whose frames all share one file."""
    write_root(root, train={}, val={"a": generate_drive(1, 0)})
    frame = dict(ego_pose=build_pose_record(build_pose()), gt_path="gts/a/a0/labels.npz")
    infos = {
        f"s{scene}": {f"{scene}-{n}": dict(frame, timestamp=500_000 * n) for n in range(length)}
        for scene, length in enumerate(lengths)
    }
    (root / "annotations.json").write_text(json.dumps(dict(val_split=[*infos], scene_infos=infos)))
    return root


def test_the_published_window_counts_and_completeness(tmp_path):
    lengths = [39] * 10 + [40] * 111 + [41] * 29
    assert (len(lengths), sum(lengths)) == (150, 6019)
    root = write_val_index(tmp_path / "whole", lengths)
    counted = {}
    for future in (6, 16):
        data = Occ3DDataset(root, future=future)
        windows = [data.get_window(index) for index in range(len(data))]
        for name, protocol in PROTOCOLS.items():
            if protocol.is_compatible(data.metainfo):
                counted[name] = sum(
                    protocol.includes_window(w["frame"], w["unbroken"]) for w in windows
                )
    published = dict(strict=4669, gast=4669, occworld=4219, i2world=4519, geniedrive=4669, dome=150)
    assert counted == published | {"strict-8s": 6019 - 19 * 150, "dome-8s": 150}

    complete = Occ3DDataset(root).describe()
    parts = [
        Occ3DDataset(root, window_stride=2),
        Occ3DDataset(root, indices=4668),
        Occ3DDataset(root, scenes=[f"s{scene}" for scene in range(149)]),
        Occ3DDataset(write_val_index(tmp_path / "listed", lengths[:-1])),
        Occ3DDataset(write_val_index(tmp_path / "cut", [38, *lengths[1:]])),
    ]
    assert complete["whole"] and not any(part.describe()["whole"] for part in parts)
    easier = Occ3DDataset(root, metainfo=dict(labelled=["driveable_surface"]))
    assert complete["fingerprint"] not in {
        part.describe()["fingerprint"] for part in [*parts, easier]
    }
    assert complete["usual_task"] and not easier.describe()["usual_task"]


def test_a_mask_leaves_out_what_was_not_observed(tmp_path, root):
    labels = generate_drive(12, 2)[0]
    for index, frame in enumerate(labels):
        masks = dict(mask_camera=frame == labels[3], mask_lidar=np.ones_like(frame))
        np.savez(root / f"gts/b/b{index}/labels.npz", semantics=frame, **masks)
    config, results = write_config(tmp_path / "copy.py", "copy-last"), {}
    for mask in (None, "camera", "lidar"):
        options = {"mask": mask, "test_evaluator.protocols": "dome"}
        results[mask] = evaluate(resolve_config(config, options, root))
    assert results["camera"]["scores"]["dome"]["IoU"]["avg"] == 100
    assert results["lidar"]["scores"] == results[None]["scores"]
    assert results[None]["scores"]["dome"]["IoU"]["avg"] < 20
    assert "only voxels that the camera observed" in format_score_table(
        dict(copy=results["camera"])
    )


def test_constant_velocity_is_exact_on_a_circle():
    step = build_pose(x=1, yaw=7)
    poses = np.stack([np.linalg.matrix_power(step, count) for count in range(10)])
    model = build_small_model("rigid-warp", trajectory="predicted")
    (sample,) = model.test_step(build_batch((generate_drive(10, 0)[0], poses)))
    np.testing.assert_allclose(sample.pred_poses, poses[1:7], atol=1e-5)


KNOWN = dict(  # windows, and mIoU and IoU of copy-last and of rigid-warp
    strict=(30, (9.22, 26.15), (16.25, 37.39)),
    gast=(30, (9.61, 27.64), (17.48, 39.28)),
    occworld=(27, (14.06, 25.47), (20.65, 36.25)),
    i2world=(29, (15.24, 26.44), (21.02, 37.62)),
    dome=(1, (42.55, 16.44), (46.93, 29.61)),
)


@pytest.mark.parametrize(("name", "column"), [("copy-last", 1), ("rigid-warp", 2)])
def test_baselines_give_the_known_values_on_a_real_drive(name, column, samples):
    """The values come from a separate NumPy implementation."""
    result = evaluate(resolve_config(name, data_root=samples / "occ3d"))
    for protocol, known in KNOWN.items():
        scores = result["scores"][protocol]
        assert scores["windows"] == known[0]
        assert [round(scores[key]["avg"], 2) for key in ("mIoU", "IoU")] == list(known[column])
    assert "1 of the official 150 scenes\nPARTIAL SPLIT" in format_score_table({name: result})
