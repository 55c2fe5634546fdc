"""`occ4d forecast`: write the forecast files and images of one scene."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from numpy.typing import NDArray
from tqdm import tqdm

from occ4d.apis.loading import build_windows, load_model
from occ4d.commands.options import choose_checkpoint, resolve_command_config
from occ4d.commands.test import describe_run
from occ4d.datasets.checks.issues import find_missing_files
from occ4d.datasets.transforms.cameras import LoadImages, PackCameraInputs
from occ4d.engine.hooks import check_layout
from occ4d.errors import Occ4dError
from occ4d.fileio.forecasts import save_forecast
from occ4d.geometry.cameras import Cameras
from occ4d.models.data_preprocessor import CameraPreprocessor
from occ4d.provenance.manifests import write_manifest
from occ4d.tasks import INSTANCES
from occ4d.visualization.visualizer import build_visualizer

IMAGE_WIDTH = 640  # pixels, of each camera


def run_command(args: Namespace) -> None:
    config = resolve_command_config(args)
    paths = forecast_scene(config, choose_checkpoint(args), args.scene, args.out, args.frame)
    written = paths[0] if len(paths) == 1 else paths[0].with_stem("*")
    print(f"Wrote {written}, with images beside it.")


def forecast_scene(
    config: Config,
    checkpoint: str | Path | None,
    scene: str,
    out: str | Path,
    frame: int | None = None,
) -> list[Path]:
    """Write `out/<scene>/<token>` as `.npz` and as images, and return the `.npz` paths.

    Args:
        scene: from any split.
        frame: the present frame, counting from 0; by default every one that can be forecast.
    """
    model = load_model(config, checkpoint)
    model.explain = True
    given = model.layout.future * (model.trajectory != "predicted")  # frames whose poses it needs
    windows = {
        present: (dataset, index)
        for present, (dataset, index) in index_scene_windows(config, scene).items()
        if dataset.with_future or dataset.get_window(index)["unbroken"][1] >= given
    }
    if not windows:
        raise Occ4dError(
            f"No frame of {scene} has {given} poses after it. Add a planned path, or use a model "
            "that predicts its trajectory."
        )
    if frame is not None and frame not in windows:
        raise Occ4dError(
            f"Frame {frame} of {scene} lacks {model.layout.history - 1} unbroken frames before it"
            f"{f' or {given} after' * bool(given)}. Use --frame {min(windows)} to {max(windows)}."
        )
    dataset: Any = windows[max(windows)][0]
    check_layout(model, dataset)
    visualizer = build_visualizer(config, dataset.metainfo | dict(trajectory=model.trajectory))
    run = describe_run(config, model, checkpoint)
    write_manifest(Path(out), run, dataset, config, **_get_scene_overrides(scene))

    paths = []
    for present in tqdm(windows if frame is None else [frame], "Forecasting", unit="window"):
        dataset, index = windows[present]
        (sample,) = model.test_step(pseudo_collate([dataset[index]]))
        paths.append(path := save_forecast(out, sample, dataset.layout.grid))
        if visualizer.view.startswith("error") and not dataset.with_future:
            continue
        images = _load_uncropped_images(dataset, index) if dataset.TASK is INSTANCES else None
        visualizer.add_datasample(path.stem, images, sample, out_file=path.with_suffix(".png"))
        visualizer.save(sample, path.with_suffix(".gif"))
    return paths


def index_scene_windows(config: Config, scene: str, **overrides: Any) -> dict[int, tuple[Any, int]]:
    """Present frame → a data set and an index in it, with the future's labels if there are any."""
    overrides |= _get_scene_overrides(scene)
    datasets = [build_windows(config, **overrides, with_future=False)]
    with suppress(Occ4dError):
        datasets.append(build_windows(config, **overrides))
    return {
        dataset.get_window(n)["frame"]: (dataset, n)
        for dataset in datasets
        for n in range(len(dataset))
    }


def _get_scene_overrides(scene: str) -> dict[str, Any]:
    return dict(split=None, scenes=[scene], window_stride=1, indices=None)


def _load_uncropped_images(dataset: Any, index: int) -> tuple[NDArray[np.uint8], Cameras] | None:
    """Return the present images without the model's crop, or None if the root has none."""
    record = dataset.get_data_info(index) | dict(rng=np.random.default_rng(0))
    scene, present = record["drive"], record["frame"]
    cameras = dataset.working_cameras
    observed = slice(record["frames"].start, present + 1)
    if find_missing_files(path for camera in cameras for path in scene.get_files(camera)[observed]):
        return None
    rows, columns = np.transpose(
        [scene.get_sensor_field(camera, "image_size")[present] for camera in cameras]
    )
    size = IMAGE_WIDTH, round(IMAGE_WIDTH * (rows / columns).max())
    batch = pseudo_collate([PackCameraInputs()(LoadImages(size)(record))])
    views = CameraPreprocessor()(batch)["inputs"]
    return views.images[0, -1].numpy(), views.cameras[0, -1]
