"""The scenes in which a method loses most, and the commands that draw them."""

import re
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np

from occ4d.reporting.comparison.differences import Difference, Key
from occ4d.reporting.comparison.pairing import Entry
from occ4d.reporting.markup import quote_shell_word
from occ4d.reporting.settings import get_headline_key

_IMAGE_DIRECTORY = Path("work_dirs/compare")


@dataclass(frozen=True)
class SceneLoss:
    """A scene's headline scores, and the present `frame` of its window with the largest loss.

    A command is empty if its result does not locate its files.
    """

    difference: Difference
    frame: int
    reference_command: str
    command: str


def find_scene_losses(reference: Entry, entry: Entry, max_count: int) -> list[SceneLoss]:
    """Return the scenes in which `entry` scores furthest below `reference`, the worst first."""
    if reference.counts is None or entry.counts is None:
        return []
    counts, (metric, _) = entry.counts, get_headline_key(entry.setting.protocol)
    expected, actual = (100 * c.compute_scene_scores() for c in (reference.counts, counts))
    window_differences = np.nan_to_num(counts.window_scores - reference.counts.window_scores)
    worst_frames = {  # later windows replace earlier ones
        int(counts.window_scenes[window]): int(counts.window_frames[window])
        for window in np.argsort(window_differences, kind="stable")[::-1]
    }
    losses = []
    for index in np.argsort(actual - expected, kind="stable")[:max_count]:
        if actual[index] < expected[index]:
            scene, frame = counts.scenes[index], worst_frames[index]
            difference = Difference(Key("scene", metric, scene), expected[index], actual[index])
            commands = (format_draw_command(e, scene, frame) for e in (reference, entry))
            losses.append(SceneLoss(difference, frame, *commands))
    return losses


def format_draw_command(entry: Entry, scene: str, frame: int) -> str:
    """Return the shell command that draws a window's forecast beside its labels, if any can."""
    result, locations = entry.result, entry.result.locations
    directory = _IMAGE_DIRECTORY / _simplify_name(str(result.path).removesuffix(".json"))
    token = result.per_scene and result.per_scene.tokens.get(scene, {}).get(str(frame))
    options: dict[str, object]
    if locations.forecasts and token:
        command, paths = "show", [str(Path(locations.forecasts, scene, f"{token}.npz"))]
        options = {"data-root": locations.data_root, "release": result.data.release}
        options |= dict(config=locations.config, view="error")
        options["out"] = directory / f"{_simplify_name(scene)}-{frame}.png"
    elif locations.config and not locations.forecasts:
        command, paths = "forecast", list(filter(None, [locations.config, locations.checkpoint]))
        # A directory accepts one model's forecasts, and a later test may replace the result file.
        model = [locations.config, result.checkpoint and result.checkpoint.sha256]
        options = dict(
            scene=scene, frame=frame, out=directory / f"{crc32(ascii(model).encode()):08x}"
        )
        options["cfg-options"] = "visualizer.view=error"
    else:
        return ""
    # A leading hyphen must not turn a path or a name into an option.
    words = [f"./{path}" if path.startswith("-") else path for path in paths]
    for name, value in options.items():
        if value is not None:
            is_ambiguous = str(value).startswith("-")
            words += [f"--{name}={value}"] if is_ambiguous else [f"--{name}", str(value)]
    return " ".join(["occ4d", command, *map(quote_shell_word, words)])


def _simplify_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-.")[-100:] or "result"
