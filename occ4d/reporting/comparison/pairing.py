"""Select the protocol of a comparison, and reject results that do not compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import ValidationError

from occ4d.errors import Occ4dError
from occ4d.evaluation.scene_counts import SceneCounts
from occ4d.evaluation.semantic.scene_counts import SemanticCounts
from occ4d.reporting.markup import replace_control_characters
from occ4d.reporting.reading import explain_invalid_file
from occ4d.reporting.schema import Result
from occ4d.reporting.settings import INPUT_FIELDS, Setting, build_setting

_MAX_REASONS = 3  # in one error message
# Fields of `SceneCounts` that must be equal for resamples to be paired.
_PAIRED_FIELDS = ("scenes", "window_scenes", "window_frames", "horizons", "ranges", "classes")


@dataclass(frozen=True, eq=False)
class Entry:
    """A result under one protocol. `counts` is None if its file has no per-scene counts."""

    name: str
    result: Result
    setting: Setting
    counts: SceneCounts | None


def build_entries(results: Sequence[Result], protocol: str | None) -> list[Entry]:
    """Select `protocol`, or else the first one that all `results` have."""
    shared = [protocol] if protocol else list(results[0].scores)
    for result in results:
        if not any(name in result.scores for name in shared):
            message = (
                f"{result.path} has the protocols {', '.join(result.scores)}, but not "
                f"{' or '.join(shared)}. Compare results of one protocol, which --protocol selects."
            )
            raise Occ4dError(replace_control_characters(message))
        shared = [name for name in shared if name in result.scores]
    # Seeds and overrides of one config have the same method name.
    has_unique_names = len({result.method for result in results}) == len(results)
    return [
        Entry(
            result.method if has_unique_names else str(result.path),
            result,
            build_setting(result, shared[0]),
            _read_counts(result, shared[0]),
        )
        for result in results
    ]


def check_comparable(reference: Entry, entry: Entry, mixed_inputs: bool) -> list[str]:
    """Raise unless the leaderboard would rank both entries in one table, on the same windows.

    Args:
        mixed_inputs: accept differences in `INPUT_FIELDS`. Their descriptions are returned.
    """
    for checked in reference, entry:
        if reason := checked.setting.describe_unknown_fields(INPUT_FIELDS if mixed_inputs else ()):
            raise Occ4dError(
                f"{checked.result.path} compares with no other result: {reason}. Write it again "
                "with `occ4d test`, or with `occ4d score` and its --input and --trajectory."
            )
    expected, actual = reference.setting, entry.setting
    # A setting omits the hashes that published rows lack, but two results must agree in them.
    first, second = reference.result.data, entry.result.data
    if first.fingerprint and second.fingerprint:
        expected = replace(expected, fingerprint=first.fingerprint)
        actual = replace(actual, fingerprint=second.fingerprint)
    if first.labels_hash and second.labels_hash:
        expected = replace(expected, content=first.describe_content())
        actual = replace(actual, content=second.describe_content())
    differences = actual.describe_differences(expected)
    input_reasons = [differences.pop(name) for name in INPUT_FIELDS if name in differences]
    if reasons := list(differences.values()) or _describe_unpaired_counts(reference, entry):
        hint = "Score both on the same data with the same options."
    elif input_reasons and not mixed_inputs:
        reasons, hint = input_reasons, "To measure the effect of that input, add --mixed-inputs."
    else:
        return input_reasons
    message = (
        f"{entry.result.path} does not compare with {reference.result.path}: "
        f"{'; '.join(reasons[:_MAX_REASONS])}. {hint}"
    )
    raise Occ4dError(replace_control_characters(message))


def _describe_unpaired_counts(reference: Entry, entry: Entry) -> list[str]:
    if reference.counts is None or entry.counts is None:
        return []
    expected, actual = vars(reference.counts), vars(entry.counts)
    return [
        f"per_scene has other {name}"
        for name in _PAIRED_FIELDS
        if not np.array_equal(expected.get(name, ()), actual.get(name, ()))
    ]


def _read_counts(result: Result, protocol: str) -> SceneCounts | None:
    if result.per_scene is None or protocol not in result.per_scene.protocols:
        return None
    counts_type: type[SceneCounts] = SemanticCounts
    if result.scores[protocol].mIoU is None:
        # Only the instance protocols need Numba, which is slow to import.
        from occ4d.evaluation.instance.scene_counts import Cam4DOccCounts, LighTROccCounts

        counts_type = Cam4DOccCounts if protocol == "cam4docc" else LighTROccCounts
    try:
        return counts_type.model_validate(result.per_scene.protocols[protocol])
    except ValidationError as error:
        raise explain_invalid_file(result.path, error, "per_scene.protocols", protocol) from None
