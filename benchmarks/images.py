"""Time the 3D view, and draw the manual's images from the demo world."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import pseudo_collate
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from occ4d.apis.loading import load_model
from occ4d.commands.forecast import index_scene_windows
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.occ3d_classes import LIDAR
from occ4d.fileio.files import atomic_path
from occ4d.geometry.grid import Grid
from occ4d.structures import OccupancySample
from occ4d.visualization import marks
from occ4d.visualization.clips import WHITE
from occ4d.visualization.perspective import PerspectiveView
from occ4d.visualization.queries import draw_queries
from occ4d.visualization.sheets import FONT, build_sheet
from occ4d.visualization.visualizer import build_visualizer

DOCS = Path(__file__).parents[1] / "docs/images"
CROSSING = "demo-val-0001", 15  # a scene and frame with vehicles in every camera
AXES = {"x": (215, 35, 35), "y": (0, 150, 50), "z": (20, 90, 230)}


def benchmark_view(labels: Path, repeats: int) -> None:
    """Print the process's CPU seconds for the first call, and the median of `repeats` more."""
    sample = OccupancySample(gt_past=np.load(labels)["semantics"][None])
    visualizer, seconds = build_visualizer({}, Occ3DDataset.METAINFO, view="3d"), []
    for _ in range(1 + repeats):
        start = time.process_time()
        visualizer.draw(sample)
        seconds.append(time.process_time() - start)
    print(f"first call {seconds[0]:.2f} s, later ones {np.median(seconds[1:]):.2f} s", flush=True)


def benchmark_processes(labels: Path, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in "Numba compiles", "from its cache":
            print(f"{name}: ", end="", flush=True)
            arguments = [
                __file__,
                "--labels",
                str(labels),
                "--repeats",
                str(repeats),
                "--in-process",
            ]
            environment = os.environ | dict(NUMBA_CACHE_DIR=cache)
            subprocess.run([sys.executable, *arguments], env=environment, check=True)


def forecast(name: str, checkpoint: Path, root: Path, scene: str, frame: int) -> tuple[Any, dict]:
    config = resolve_config(name, data_root=root)
    model, (dataset, index) = (
        load_model(config, checkpoint),
        index_scene_windows(config, scene)[frame],
    )
    model.explain = True
    (sample,) = model.test_step(pseudo_collate([dataset[index]]))
    return sample, dataset.metainfo | dict(trajectory=model.trajectory)


def draw_grids(sample: OccupancySample, meta: dict, out: Path) -> None:
    build_visualizer({}, meta, view="3d", size=560, zoom=1.3).save(sample, out / "forecast.gif")
    errors = build_visualizer({}, meta, view="error", columns=3, size=400).draw(sample)
    save_small(Image.fromarray(errors), out / "errors.png")


def draw_frames(path: Path) -> None:
    """Draw the axes of each coordinate frame at its origin on the car, in a small grid."""
    grid = Grid(shape=(18, 12, 6), voxel_size=0.5, origin=(-3.5, -3.0, 0.0))
    labels = np.full(grid.shape, 1, np.uint8)
    labels[0, 0, 0] = 0
    view = PerspectiveView(grid, 1000, azimuth=-58, elevation=30, zoom=1)
    canvas = 255 - (255 - view.draw(labels, [(255, 190, 0), WHITE])) // 2  # axes show through
    corners = grid.origin + np.indices((2, 2, 2)).reshape(3, -1).T * grid.extent
    for edges in (0, 4, 6, 2, 0), (2, 3, 7, 5, 4), (6, 7):  # all that don't cross the car
        marks.draw_line(canvas, view.project(corners[list(edges)]), (180, 180, 180), 1)
    # Each frame's origin, its axes in the ego frame, its name and the name's pixel offset.
    frames: list[tuple[Sequence[float], Any, str, tuple[int, int]]] = [
        (grid.origin, np.eye(3) * 1.2, "grid: from the lowest corner of voxel [0, 0, 0]", (90, -6)),
        ((0, 0, 0), np.diag([4.4, 2.6, 1.2]), "ego: on the road, under the rear axle", (-120, 70)),
        (LIDAR, [(0, -1.1, 0), (1.1, 0, 0), (0, 0, 1.1)], "nuScenes' LiDAR", (-150, -50)),
        ((2.9, 0, 1.5), [(0, -1.1, 0), (0, 0, -0.7), (1.3, 0, 0)], "camera", (-10, -34)),
    ]
    annotations: list[tuple[NDArray, str, Any, str]] = []
    for origin, axes, name, offset in frames:
        start = view.project(np.array(origin))
        for (axis, colour), tip in zip(
            AXES.items(), view.project(np.add(origin, axes)), strict=True
        ):
            along = (tip - start) / np.linalg.norm(tip - start)
            across = along[::-1] * (6, -6)
            marks.draw_line(canvas, np.stack([start, tip - 8 * along]), WHITE, 5)
            marks.draw_line(canvas, np.stack([start, tip - 8 * along]), colour, 3)
            marks.draw_polygon(
                canvas,
                np.stack([tip, tip - 16 * along + across, tip - 16 * along - across]),
                colour,
            )
            annotations.append((tip + 12 * along, axis, colour, "mm"))
        marks.draw_dot(canvas, start, marks.OUTLINE_COLOUR, 4)
        annotations.append((start + offset, name, marks.OUTLINE_COLOUR, "lm"))
    under = view.project(np.zeros(3))
    marks.draw_line(canvas, np.add(under, [(0, 0), (0, 58)]), marks.OUTLINE_COLOUR, 1)
    image = Image.fromarray(canvas)
    draw = ImageDraw.Draw(image)
    for position, text, colour, anchor in annotations:
        draw.text(tuple(position), text, colour, FONT, anchor, stroke_width=2, stroke_fill="white")
    save_small(build_sheet([[image]]), path)


def save_small(image: Image.Image, path: Path) -> None:
    with atomic_path(path) as temporary_path:
        image.quantize(dither=Image.Dither.NONE).save(temporary_path, optimize=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--labels", type=Path, help="time the view of this labels.npz of Occ3D")
    add("--repeats", type=int, default=7)
    add("--in-process", action="store_true", help="time in this process, with the default cache")
    add("--frames", action="store_true", help="draw frames.png")
    add("--gast-vp", type=Path, help="a gast-vp-tiny checkpoint, for forecast.gif and errors.png")
    add("--lightrocc", type=Path, help="a lightrocc-tiny checkpoint, for queries.png")
    add("--data-root", type=Path, default=Path("data/demo"), help="the demo world")
    add("--scene", default="demo-val-0004", help="of the GAST-VP forecast")
    add("--frame", type=int, default=6)
    add("--out", type=Path, default=DOCS)
    args = parser.parse_args()
    if args.labels:
        (benchmark_view if args.in_process else benchmark_processes)(args.labels, args.repeats)
    if args.frames:
        draw_frames(args.out / "frames.png")
    if args.gast_vp:
        window = args.data_root, args.scene, args.frame
        draw_grids(*forecast("gast-vp-tiny", args.gast_vp, *window), args.out)
    if args.lightrocc:
        queries = draw_queries(
            *forecast("lightrocc-tiny", args.lightrocc, args.data_root, *CROSSING)
        )
        save_small(queries, args.out / "queries.png")


if __name__ == "__main__":
    main()
