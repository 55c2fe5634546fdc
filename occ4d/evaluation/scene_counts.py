"""What a result stores of each scene, so that any selection of scenes can be scored again.

Shapes use S for scenes, R for resamples of them, W for windows, H for horizons and B for ranges.
This module and its subclasses do not import PyTorch, so that `occ4d compare` starts quickly.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, model_validator

from occ4d.evaluation.bootstrap import compute_interval, sample_scene_counts
from occ4d.evaluation.iou import Fractions
from occ4d.evaluation.packed_arrays import Array
from occ4d.evaluation.protocols import as_percent

Draws = NDArray[np.float64]  # (R, S): how often each resample contains each scene
# Nested like a result's `scores.<protocol>`, with (R,) fractions as the leaves.
ResampledScores = dict[str, Any]


class Window(NamedTuple):
    """A scored window. `score` only selects the window to draw, and is NaN if undefined."""

    scene: str
    frame: int
    token: str
    score: float


def build_window(sample: Mapping[str, Any], score: float) -> Window:
    frame, token = sample.get("frame") or 0, sample.get("token", "")
    return Window(sample.get("scene", ""), int(frame), str(token), float(score))


class SceneCounts(BaseModel):
    """The counts of one protocol. `SHAPES` has the axes of each array, by letter or size."""

    model_config = ConfigDict(strict=True, defer_build=True)
    SHAPES: ClassVar[dict[str, str]] = {}

    scenes: list[str]
    horizons: list[str]
    ranges: list[str]
    window_scenes: Array
    window_frames: Array
    window_scores: Array

    def compute_scores(self, draws: Draws, range_index: int | None = None) -> ResampledScores:
        """Score each resample, within one range or else the entire grid."""
        raise NotImplementedError

    def compute_scene_scores(self) -> Fractions:
        """Return the (S,) headline score of each scene alone."""
        raise NotImplementedError

    def compute_scene_weights(
        self, metric: str, class_name: str | None = None, range_index: int | None = None
    ) -> NDArray:
        """Return (S,) values in proportion to the influence of each scene's labels on a score."""
        raise NotImplementedError

    def compute_total_scores(self) -> dict[str, Any]:
        """Return the scores of all scenes in percent, with None where they are undefined."""

        def convert(scores: Any) -> Any:
            if isinstance(scores, dict):
                return {key: convert(value) for key, value in scores.items()}
            return as_percent(scores)[0]

        return convert(self.compute_scores(np.ones((1, len(self.scenes)))))

    def compute_intervals(self, metrics: Sequence[str], span: str) -> dict[str, Any]:
        """Return the 95 % interval over scenes of each metric at `span`."""
        if (scene_count := len(self.scenes)) < 2:
            return dict.fromkeys(metrics)
        scores = self.compute_scores(sample_scene_counts(scene_count))
        return {metric: compute_interval(scores[metric][span], scene_count) for metric in metrics}

    def get_axis_sizes(self) -> dict[str, int]:
        return dict(S=len(self.scenes), H=len(self.horizons), B=len(self.ranges))

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        sizes = self.get_axis_sizes()
        window_shapes = dict.fromkeys(("window_scenes", "window_frames", "window_scores"), "W")
        for name, axes in (window_shapes | self.SHAPES).items():
            array = getattr(self, name)
            expected = tuple(
                int(axis) if axis.isdigit() else sizes.setdefault(axis, size)
                for axis, size in zip(axes, array.shape, strict=False)
            )
            if array.ndim != len(axes) or array.shape != expected:
                raise ValueError(f"{name} should have the axes {axes}, not shape {array.shape}")
            is_count = not name.endswith(("_scores", "confidences"))
            if is_count and not (np.isfinite(array) & (array >= 0)).all():
                raise ValueError(f"{name} should be finite and not negative")
        if not self.window_frames.dtype.kind == self.window_scenes.dtype.kind == "i":
            raise ValueError("window_scenes and window_frames should be integers")
        if not np.array_equal(np.unique(self.window_scenes), range(len(self.scenes))):
            raise ValueError("window_scenes should contain the index of each scene")
        return self


def resample_counts(draws: Draws, counts: NDArray) -> NDArray[np.float64]:
    """Return the (R, ...) sums of (S, ...) counts."""
    return np.tensordot(draws, counts, axes=1)


def describe_windows(windows: Sequence[Window]) -> dict[str, Any]:
    """Return the fields of `SceneCounts` that list the scenes and windows."""
    # Sorted, so that every method and any number of ranks resample the same scenes.
    scene_indices = {scene: index for index, scene in enumerate(sorted({w.scene for w in windows}))}
    windows = sorted(windows, key=lambda window: (window.scene, window.frame))
    return dict(
        scenes=list(scene_indices),
        window_scenes=np.array([scene_indices[window.scene] for window in windows], np.int64),
        window_frames=np.array([window.frame for window in windows], np.int64),
        window_scores=np.array([window.score for window in windows], np.float32),
    )


def dump_scene_counts(
    counts: Mapping[str, SceneCounts], windows: Iterable[Window]
) -> dict[str, Any]:
    """Return a result's `per_scene`, from the counts of each protocol."""
    tokens: dict[str, dict[str, str]] = defaultdict(dict)
    for window in windows:
        tokens[window.scene][str(window.frame)] = window.token
    protocols = {name: protocol_counts.model_dump() for name, protocol_counts in counts.items()}
    return dict(protocols=protocols, tokens=dict(tokens))
