"""The visualizer used by `occ4d show`, `occ4d forecast`, `--show-dir` and TensorBoard."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from mmengine.visualization import Visualizer
from numpy.typing import NDArray
from PIL import Image

from occ4d.errors import Occ4dError
from occ4d.geometry.cameras import Cameras
from occ4d.registry import VISUALIZERS
from occ4d.visualization.bev import TopView
from occ4d.visualization.cameras import draw_on_cameras
from occ4d.visualization.clips import Clip, Sample, build_clip
from occ4d.visualization.panels import ClipRenderer
from occ4d.visualization.perspective import PerspectiveView
from occ4d.visualization.queries import draw_queries
from occ4d.visualization.sheets import save_gif, save_image, save_video
from occ4d.visualization.timeline import save_recording

VIEWS = ("bev", "3d", "error", "error-3d")
STILLS, ANIMATIONS = (".png", ".jpg"), {".gif": save_gif, ".mp4": save_video}
SUFFIXES = (*STILLS, *ANIMATIONS, ".rrd")
MIN_SIZE, MAX_SIZE = 32, 4096  # pixels, of a panel
_OPTIONAL_INTEGER = Integral | None


@VISUALIZERS.register_module()
class ForecastVisualizer(Visualizer):
    """Draws the past, forecast and ground truth of an occupancy or instance sample.

    Args:
        view: one of `VIEWS`.
        size: of a panel's longer side, in pixels. The default depends on the view.
        columns: the maximum number of times in a still; by default 6 from above, and 3 in 3D.
        azimuth, elevation, zoom: passed to `PerspectiveView`.
        options: passed to mmengine's `Visualizer`.
    """

    fig_save_canvas: Any
    dataset_meta: Any = None  # the base class's property stores it only on rank 0

    def __init__(
        self,
        name: str = "visualizer",
        view: str = "bev",
        size: int | None = None,
        columns: int | None = None,
        azimuth: float = 0.0,
        elevation: float = 44.0,
        zoom: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(name, **options)
        sizes = f"an integer from {MIN_SIZE} to {MAX_SIZE}"
        for key, value, expected_type, is_valid, expected in (
            ("view", view, str, lambda: view in VIEWS, ", ".join(VIEWS)),
            (
                "size",
                size,
                _OPTIONAL_INTEGER,
                lambda: size is None or MIN_SIZE <= size <= MAX_SIZE,
                sizes,
            ),
            (
                "columns",
                columns,
                _OPTIONAL_INTEGER,
                lambda: columns is None or columns >= 1,
                "1, 2 or more",
            ),
            ("azimuth", azimuth, Real, lambda: math.isfinite(azimuth), "a number of degrees"),
            ("elevation", elevation, Real, lambda: 0 < elevation <= 90, "degrees above 0, to 90"),
            ("zoom", zoom, Real, lambda: 0 < zoom < math.inf, "more than 0"),
        ):
            if not (isinstance(value, expected_type) and is_valid()):
                raise Occ4dError(f"The visualizer's {key} is {value!r}. Use {expected}.")
        self.view, self.size, self.camera = view, size, (azimuth, elevation, zoom)
        self.columns = columns or (3 if view.endswith("3d") else 6)

    def _initialize_fig(self, fig_cfg: dict[str, Any]) -> tuple[Any, ...]:
        """Return placeholders. Matplotlib is slow to import, and is unused before `set_image`."""
        return None, SimpleNamespace(get_dpi=lambda: None), None

    def set_image(self, image: NDArray[np.uint8]) -> None:
        """Set the image on which the base class's `draw_*` methods draw."""
        if self.fig_save_canvas is None:
            self.fig_save_canvas, self.fig_save, self.ax_save = super()._initialize_fig(
                self.fig_save_cfg
            )
            self.dpi = self.fig_save.get_dpi()
        super().set_image(image)

    def add_datasample(
        self,
        name: str,
        image: tuple[NDArray[np.uint8], Cameras] | None = None,
        data_sample: Any = None,
        draw_gt: bool = True,
        draw_pred: bool = True,
        step: int = 0,
        out_file: str | Path | None = None,
    ) -> None:
        """Draw a sample to `out_file`, or else to the backends.

        Instances also get `<name>-cameras` if there is an `image`, and `<name>-queries` if the
        sample has `pred_attention`. As files, those are `<stem>.jpg` and `<stem>-queries.jpg`.

        Args:
            image: the present frame's (C, rows, columns, 3) images, and their (C,) cameras.
        """
        is_drawn = {"gt_": draw_gt, "pred_": draw_pred}
        hidden_prefixes = tuple(prefix for prefix, drawn in is_drawn.items() if not drawn)
        shown = {
            key: value for key, value in data_sample.items() if not key.startswith(hidden_prefixes)
        }
        sample, extras = type(data_sample)(**shown), {}
        if image is not None:
            extras["cameras"] = draw_on_cameras(sample, self.dataset_meta, *image)
        if "pred_attention" in sample:
            extras["queries"] = draw_queries(sample, self.dataset_meta)
        if out_file is None:
            self.add_image(name, self.draw(sample), step)
        else:
            self.save(sample, out_file)
        for suffix, extra_image in extras.items():
            if out_file is None:
                self.add_image(f"{name}-{suffix}", np.array(extra_image), step)
            else:
                path = Path(out_file)
                stem = path.stem if suffix == "cameras" else f"{path.stem}-{suffix}"
                save_image(extra_image, path.with_name(f"{stem}.jpg"))

    def draw(self, sample: Sample) -> NDArray[np.uint8]:
        """Draw the still image, as (rows, columns, 3) RGB."""
        return np.array(self._draw_still(self._build_clip(sample)))

    def save(self, sample: Sample, path: str | Path) -> None:
        """Save a still, an animation or a Rerun recording, depending on the suffix of `path`."""
        suffix, clip = check_suffix(path := Path(path)), self._build_clip(sample)
        if suffix in STILLS:
            save_image(self._draw_still(clip), path)
        elif suffix in ANIMATIONS:
            ANIMATIONS[suffix](*self._build_renderer(clip).draw_animation(), path)
        else:
            save_recording(clip, path)

    def _build_clip(self, sample: Sample) -> Clip:
        if self.dataset_meta is None:
            raise Occ4dError("The visualizer has no dataset_meta. Set it to a data set's metainfo.")
        clip = build_clip(sample, self.dataset_meta)
        return clip.build_error_clip() if self.view.startswith("error") else clip

    def _draw_still(self, clip: Clip) -> Image.Image:
        if clip.has_instances and self.view == "bev":
            return self._build_renderer(clip, large=True).draw_overview()
        return self._build_renderer(clip).draw_still(self.columns)

    def _build_renderer(self, clip: Clip, large: bool = False) -> ClipRenderer:
        scale = 2 if large or sum(map(len, clip.rows.values())) == 1 else 1
        if self.view.endswith("3d"):
            return ClipRenderer(
                clip, PerspectiveView(clip.grid, self.size or 640 * scale, *self.camera)
            )
        return ClipRenderer(clip, TopView(clip.grid, self.size or 440 * scale, clip.has_instances))


def check_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise Occ4dError(f"Can't draw to {path}. End its name with {', '.join(SUFFIXES)}.")
    return suffix


def draw_forecast(
    sample: Sample, meta: Mapping[str, Any], path: str | Path | None = None, **options: Any
) -> NDArray[np.uint8]:
    """Return a sample's RGB still, and save it if `path` is set. `options` go to the visualizer."""
    visualizer = ForecastVisualizer(**options)
    visualizer.dataset_meta = meta
    image = visualizer.draw(sample)
    if path is not None and check_suffix(Path(path)) in STILLS:
        save_image(Image.fromarray(image), Path(path))
    elif path is not None:
        visualizer.save(sample, path)
    return image


def build_visualizer(
    config: Mapping[str, Any], meta: Mapping[str, Any], **options: Any
) -> ForecastVisualizer:
    """Build the config's visualizer without backends, or else a default `ForecastVisualizer`."""
    settings = dict(config.get("visualizer") or {}, vis_backends=None, name="forecasts")
    visualizer_class = VISUALIZERS.get(settings.pop("type", "Visualizer"))
    if not (visualizer_class and issubclass(visualizer_class, ForecastVisualizer)):
        visualizer_class, settings = ForecastVisualizer, {}
    visualizer = visualizer_class(**settings | options)
    visualizer.dataset_meta = meta
    return visualizer
