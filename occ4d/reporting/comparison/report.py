"""Assemble the content of a comparison, independent of its output format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from occ4d.reporting.comparison.differences import (
    Difference,
    Samples,
    collect_stored_scores,
    compute_differences,
    resample_scores,
)
from occ4d.reporting.comparison.pairing import Entry, check_comparable
from occ4d.reporting.comparison.scenes import SceneLoss, find_scene_losses
from occ4d.reporting.settings import get_headline_key

_MIN_MEASURED_SCENES = 8  # the smallest count at which the tests check the intervals' coverage


@dataclass(frozen=True)
class Comparison:
    """One result against the reference."""

    reference: Entry
    entry: Entry
    differences: list[Difference]
    losses: list[SceneLoss]
    notes: list[str]

    @property
    def title(self) -> str:
        return f"{self.entry.name} against {self.reference.name}"

    @property
    def description(self) -> str:
        setting = self.entry.setting
        return "; ".join([setting.data_title, f"protocol {setting.protocol}", *setting.details[:1]])


def build_comparisons(
    entries: Sequence[Entry], max_scene_count: int, mixed_inputs: bool
) -> list[Comparison]:
    """Compare each of `entries` with the first."""
    reference, *others = entries
    input_differences = [check_comparable(reference, entry, mixed_inputs) for entry in others]
    reference_samples, comparisons = _sample_scores(reference), []
    for entry, reasons in zip(others, input_differences, strict=True):
        differences = compute_differences(
            reference_samples, _sample_scores(entry), reference.counts
        )
        losses = find_scene_losses(reference, entry, max_scene_count)
        notes = [f"The inputs differ: {'; '.join(reasons)}."] if reasons else []
        notes += _iter_notes(reference, entry, differences, losses)
        comparisons.append(Comparison(reference, entry, differences, losses, notes))
    return comparisons


def _sample_scores(entry: Entry) -> Samples:
    protocol = entry.setting.protocol
    samples = collect_stored_scores(entry.result.scores[protocol])
    if entry.counts is not None:
        samples |= resample_scores(entry.counts, get_headline_key(protocol)[1])
    return samples


def _iter_notes(
    reference: Entry, entry: Entry, differences: Sequence[Difference], losses: Sequence[SceneLoss]
) -> Iterator[str]:
    for compared in reference, entry:
        if compared.result.tuned_on_val:
            yield f"{compared.name} was tuned on val."
        if compared.counts is None:
            yield (
                f"{compared.result.path} has no per-scene counts, so there are no intervals, "
                "ranges or scenes. Write it again with `occ4d test` or `occ4d score`."
            )
    if reference.counts is None or entry.counts is None:
        return
    scene_count = len(entry.counts.scenes)
    if scene_count == 1:
        yield "One scene gives no interval. Score more scenes."
    elif scene_count < _MIN_MEASURED_SCENES:
        yield f"With only {scene_count} scenes, the intervals are approximate. Score more scenes."
    if scene_count > 1 and not all(difference.interval for difference in differences):
        yield "An interval needs labels in two scenes. RayIoU has none."
    if not any(difference.key.group == "class" for difference in differences):
        yield "Instance forecasts have no classes, so there are no differences by class."
    if not losses:
        yield f"{entry.name} scores below {reference.name} in no scene."
    elif not (losses[0].command and losses[0].reference_command):
        yield "A result without `locations` has no command that draws it. Test it again."
