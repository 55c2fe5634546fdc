"""The query analysis, against a worked example and a reference implementation."""

import json

import numpy as np
import pytest
from pytest import approx

from occ4d.errors import Occ4dError
from occ4d.evaluation import window_metric
from occ4d.evaluation.instance.query_analysis import QueryMetric
from occ4d.reporting.tables import format_query_table
from tests.evaluation.test_instance_scores import NONE, A, build_instances


def build_window(objects, centres, scores, hidden=()):
    """Build a sample. The `hidden` objects have no voxels in the present frame."""
    tracks = [A] * len(objects) + [[NONE, A, A]] * len(hidden)
    return dict(
        gt_instances=build_instances(tracks, centres=[*objects, *hidden], history=1),
        pred_queries=dict(scores=np.float32(scores), centres=np.reshape(centres, (-1, 3))),
    )


def feed_metric(samples, **options):
    metric = QueryMetric(**options)
    metric.dataset_meta = dict(history=2)
    metric.process(None, samples)
    return metric


def compute_report(*samples, **options):
    metric = feed_metric(samples, **options)
    metric.evaluate(len(samples))
    return json.loads(json.dumps(metric.report, allow_nan=False))["queries"]


def test_a_worked_case():
    objects = [(0, 0, 0), (10, 0, 0), (20, 0, 0), (30, 0, 0)]
    centres = [(0, 0, 0), (0, 1, 0), (10, 0, 0.5), (20, 0, 1.1), (40, 0, 0)]
    sample = build_window(objects, centres, [0.6, 0.9, 0.2, 0.7, 0.2], hidden=[(40, 0, 0)])
    actual = compute_report(sample)
    assert [actual[key] for key in ("labels", "coverage", "invalid", "duplicate")] == [
        4,
        50,
        40,
        20,
    ]
    assert actual["AUC"] == approx(100 * (1 + 2 + 0.5) / 6)
    rows = [line.split()[-5:] for line in format_query_table(actual).splitlines()]
    assert rows[0] == ["coverage", "invalid", "duplicate", "TPR", "FPR"]
    assert rows[2] == ["25.00", "33.33", "33.33", "66.67", "50.00"]
    assert rows[3] == ["25.00", "0.00", "0.00", "33.33", "0.00"]
    assert compute_report(sample, radius=2)["coverage"] == 75


def generate_windows():
    rng = np.random.default_rng(0)
    for count in rng.integers(6, size=20):
        scores = 1 / (1 + np.exp(rng.normal(3, 4, 30)))
        yield rng.uniform(0, 3, (count, 3)), rng.uniform(0, 3, (30, 3)), scores


def test_the_metrics_equal_a_reference():
    cases, records = list(generate_windows()), []
    for index, (objects, centres, scores) in enumerate(cases):
        for centre, score in zip(centres, scores, strict=True):
            near = [(np.linalg.norm(centre - o), n) for n, o in enumerate(objects)]
            distance, owner = min(near, default=(9, None))
            records.append((score, (index, owner) if distance <= 1 else None))
    actual = compute_report(*(build_window(*case) for case in cases))
    curve, labels = actual["curve"], sum(len(case[0]) for case in cases)
    valid, invalid = ([s for s, o in records if bool(o) == is_valid] for is_valid in (True, False))
    for row, threshold in enumerate(curve["min_confidence"]):
        kept = [owner for score, owner in records if score >= threshold]
        wrong, covered = kept.count(None), len(set(kept) - {None})
        expected = dict(
            coverage=covered / labels,
            invalid=wrong / len(kept),
            duplicate=(len(kept) - wrong - covered) / len(kept),
            TPR=(len(kept) - wrong) / len(valid),
            FPR=wrong / len(invalid),
        )
        assert {key: curve[key][row] / 100 for key in expected} == approx(expected)
    assert actual["AUC"] == approx(100 * np.greater.outer(valid, invalid).mean(), abs=0.02)


def test_ranks_change_nothing(monkeypatch):
    samples = [build_window(*case) for case in generate_windows()]
    samples = [dict(sample, frame=frame) for frame, sample in enumerate(samples)]
    expected, gathered = compute_report(*samples), []
    monkeypatch.setattr(
        window_metric,
        "all_gather_object",
        lambda local_counts: gathered.append(local_counts) or gathered,
    )
    for partition in (samples[7:], [], samples[:7]):
        metric = feed_metric(partition)
        headline = metric.evaluate(len(samples))
    assert metric.report["queries"] == expected and not metric.buffer
    assert headline["queries/AUC"] == expected["AUC"]


def test_what_is_undefined_is_null():
    actual = compute_report(build_window([], [(0, 0, 0)] * 2, [0, 1]), build_window([], [], []))
    assert (actual["coverage"], actual["invalid"], actual["AUC"]) == (None, 100, None)
    assert "AUC -" in format_query_table(actual) and compute_report()["invalid"] is None


def test_incompatible_samples_are_rejected():
    with pytest.raises(Occ4dError, match="no `pred_queries`"):
        feed_metric([dict(gt_instances=None)])
    with pytest.raises(Occ4dError, match="outside 0 to 1"):
        feed_metric([build_window([], [(0, 0, 0)], [-2])])
    with pytest.raises(Occ4dError, match="radius"):
        QueryMetric(radius=0)
