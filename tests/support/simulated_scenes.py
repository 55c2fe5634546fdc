"""Two methods' counts on simulated scenes, whose true difference is that of a large population.

`python -m tests.support.simulated_scenes` prints how often `occ4d compare`'s intervals cover it.
"""

from collections import defaultdict

import numpy as np
from scipy.special import expit

from occ4d.evaluation.instance.scene_counts import LighTROccCounts
from occ4d.evaluation.semantic.scene_counts import SemanticCounts
from occ4d.reporting.comparison.differences import (
    Key,
    compute_differences,
    iter_scores,
    resample_scores,
)

# The fraction of scenes that contain each class.
CLASS_FREQUENCIES = dict(road=1.0, building=1.0, car=0.9, truck=0.6, bus=0.3)
POPULATION_SIZE = 100_000


def describe_scenes(scene_count):
    return dict(
        scenes=list(map(str, range(scene_count))),
        horizons=["1s"],
        ranges=["all"],
        window_scenes=np.arange(scene_count),
        window_frames=np.zeros(scene_count, int),
        window_scores=np.zeros(scene_count),
    )


def simulate_semantic_counts(rng, scene_count):
    """Class sizes are log-normal. A scene's difficulty is shared, and a method's gain varies."""
    shape, classes = (scene_count, len(CLASS_FREQUENCIES)), list(CLASS_FREQUENCIES)
    is_present = rng.random(shape) < list(CLASS_FREQUENCIES.values())
    labels = (rng.lognormal([10, 10, 8, 7, 7], [0.3, 0.6, 1, 1, 1], shape) * is_present).astype(int)
    difficulty = rng.normal(0, 0.6, (scene_count, 1)) + rng.normal(0, 0.4, shape)
    for gain in 0.0, 0.3:
        quality = gain - difficulty + rng.normal(0, 0.2, (scene_count, 1))
        hits = rng.binomial(labels, expit(quality + rng.normal(0, 0.2, shape)))
        predictions = hits + rng.poisson(5 + 0.5 * labels * expit(-quality))
        counts = np.stack([hits, labels, predictions], axis=1)
        yield SemanticCounts(
            **describe_scenes(scene_count),
            **dict(classes=classes, labelled=classes, movable=classes[2:]),
            **dict(average="mean", absent_classes="skipped"),
            counts=np.concatenate([counts, counts.sum(2, keepdims=True)], axis=2)[:, None, None],
        )


def simulate_instance_counts(rng, scene_count):
    """Object counts are log-normal. Each has one prediction, whose confidence is informative."""
    labels = 1 + rng.poisson(rng.lognormal(2.5, 0.6, scene_count))
    difficulty = rng.normal(0, 0.6, scene_count)
    for gain in 0.0, 0.3:
        quality = gain - difficulty + rng.normal(0, 0.3, scene_count)
        sizes = labels.repeat(2).reshape(-1, 2)
        logits = quality.repeat(2 * labels) + rng.logistic(size=2 * labels.sum())
        hits = logits[:, None] > [-0.5, 0, 0.5]
        iou = np.stack([expit(quality - 1), np.ones(scene_count)], axis=1)
        yield LighTROccCounts(
            **describe_scenes(scene_count),
            iou=np.broadcast_to(iou[:, None, None], (scene_count, 3, 2, 2)),
            confidences=logits + rng.normal(0, 2, len(logits)),
            **dict(hits=hits, prediction_counts=sizes, label_counts=sizes),
            **dict(query_confidences=np.zeros(0), query_hits=np.zeros((0, 1), bool)),
            query_counts=np.zeros(scene_count, int),
            recall=np.stack([rng.binomial(labels, expit(quality)), labels], axis=1),
            tsc=iou,
        )


def compute_true_differences(simulate, population_size=POPULATION_SIZE):
    reference, other = (
        dict(iter_scores(counts.compute_total_scores()))
        for counts in simulate(np.random.default_rng(0), population_size)
    )
    return {key: other[key] - reference[key] for key in reference}


def measure_coverage(simulate, true_differences, scene_count, trial_count):
    """Return, by score, the percentage of its intervals that contain the true difference."""
    rng, outcomes = np.random.default_rng(scene_count), defaultdict(list)
    for _ in range(trial_count):
        pair = list(simulate(rng, scene_count))
        samples = [resample_scores(counts, "avg") for counts in pair]
        for difference in compute_differences(*samples, pair[0]):
            if difference.interval:
                low, high = difference.interval
                outcomes[difference.key].append(low <= true_differences[difference.key] <= high)
    return {key: 100 * np.mean(values) for key, values in outcomes.items()}


if __name__ == "__main__":
    semantic_keys = [Key("overall", metric, "avg") for metric in ("mIoU", "IoU")]
    semantic_keys += [Key("class", "IoU", name) for name in ("car", "truck", "bus")]
    instance_keys = [Key("overall", metric, "avg") for metric in ("IoU", "AP")]
    for simulate, keys in (
        (simulate_semantic_counts, semantic_keys),
        (simulate_instance_counts, instance_keys),
    ):
        print(simulate.__name__, *(f"{key.metric} {key.name}" for key in keys), sep="; ")
        true_differences = compute_true_differences(simulate)
        for scene_count in 2, 4, 8, 15, 30, 150:
            coverage = measure_coverage(simulate, true_differences, scene_count, 1000)
            print(f"{scene_count:3} scenes", *(f"{coverage[key]:5.1f}" for key in keys), flush=True)
