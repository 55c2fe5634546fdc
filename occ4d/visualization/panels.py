"""Rendering of a clip's frames as panels, on one sheet or as an animation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from occ4d.visualization import marks
from occ4d.visualization.bev import TopView, find_top_labels
from occ4d.visualization.clips import Clip, Frame
from occ4d.visualization.perspective import PerspectiveView
from occ4d.visualization.sheets import add_caption, build_sheet

MAX_WHITE_FRACTION = 0.7  # fraction of white in the latest step's colour
SINGLE_FRAME_DURATION = 1.0  # seconds


class ClipRenderer:
    """Renders one clip in one view."""

    def __init__(self, clip: Clip, view: TopView | PerspectiveView) -> None:
        self.clip, self.view = clip, view

    def draw_still(self, columns: int) -> Image.Image:
        """Draw a row each of past, forecast and truth, at up to `columns` evenly spaced times."""
        past, names = self.clip.rows.get("past", ()), self._get_future_rows()
        if len(past) == 1 and not names:  # one frame needs no caption
            return build_sheet([[Image.fromarray(self._draw(past[0]))]], self.clip.legend)
        rows = [[self._draw_panel("past", time) for time in _select_times(past, columns)]]
        if names:
            times = _select_times(self.clip.rows[names[0]], columns)
            rows += [[self._draw_panel(name, time) for time in times] for name in names]
        if len(past) == len(rows) - 1 == 1:  # a single sequence continues in the same row
            rows = [rows[0] + rows[1]]
        return build_sheet(rows, self.clip.legend)

    def draw_overview(self) -> Image.Image:
        """Draw all time steps of the instances from above. Later steps are paler."""
        assert isinstance(self.view, TopView)
        palette, panels = np.array(self.clip.palette), []
        for name, frames in self.clip.rows.items():
            colours = np.full((*self.clip.grid.shape[:2], 3), 255, np.uint8)
            for frame in reversed(frames):
                top, _ = find_top_labels(frame.labels, free := len(palette) - 1)
                base_colours, white = (
                    palette[top[top != free]],
                    MAX_WHITE_FRACTION * frame.time / frames[-1].time,
                )
                colours[top != free] = (base_colours + white * (255 - base_colours)).round()
            image = self.view.finish(colours)
            marks.draw_trajectories(image, frames[0].trajectories, self.view.project)
            panels.append(add_caption(image, f"{name}: 0 to {frames[-1].time:g} s, later is paler"))
        return build_sheet([panels])

    def draw_animation(self) -> tuple[list[Image.Image], NDArray]:
        """Return frames of the past, then of forecast and truth, and their durations in seconds."""
        past, names = self.clip.rows.get("past", ()), self._get_future_rows()
        future = self.clip.rows[names[0]] if names else ()
        rows = [[self._draw_panel("past", frame.time)] * max(1, len(names)) for frame in past]
        rows += [[self._draw_panel(name, frame.time) for name in names] for frame in future]
        pages = [build_sheet([row], self.clip.legend) for row in rows]
        size = tuple(np.max([page.size for page in pages], axis=0).tolist())
        frames = [Image.new("RGB", size, "white") for _ in pages]
        for frame, page in zip(frames, pages, strict=True):
            frame.paste(page)
        steps = np.diff([frame.time for frame in (*past, *future)])
        return frames, np.append(steps, steps[-1] if len(steps) else SINGLE_FRAME_DURATION)

    def _get_future_rows(self) -> list[str]:
        return [name for name in self.clip.rows if name != "past"]

    def _draw_panel(self, name: str, time: float) -> Image.Image | None:
        frame = next(
            (candidate for candidate in self.clip.rows[name] if candidate.time == time), None
        )
        seconds = f"{time:+.2f}".removesuffix("0")
        caption = "present" if (name, time) == ("past", 0) else f"{name} {seconds} s"
        return None if frame is None else add_caption(self._draw(frame), caption)

    def _draw(self, frame: Frame) -> NDArray[np.uint8]:
        image, trajectories = self.view.draw(frame.labels, self.clip.palette), frame.trajectories
        first = next(iter(self.clip.rows.values()))[-1 if "past" in self.clip.rows else 0]
        if self.clip.has_instances or frame is not first:  # label only the first frame
            trajectories = [replace(trajectory, label="") for trajectory in trajectories]
        marks.draw_trajectories(image, trajectories, self.view.project)
        return image


def _select_times(frames: Sequence[Frame], count: int) -> list[float]:
    """Return up to `count` evenly spaced times, including the last and a leading present."""
    from_present = count > 1 and bool(frames) and frames[0].time == 0
    first = 0 if from_present else max(0, len(frames) / count - 1)
    picks = np.linspace(first, len(frames) - 1, min(count, len(frames)))
    return [frames[round(pick)].time for pick in picks]
