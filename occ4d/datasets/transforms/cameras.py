"""Transforms from a `NuScenesCameraDataset` record to a camera model's input."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from occ4d.datasets.readers.images import read_image, read_image_size
from occ4d.datasets.transforms.occupancy import WINDOW_KEYS, Record
from occ4d.errors import Occ4dError
from occ4d.opencv import cv2
from occ4d.registry import TRANSFORMS
from occ4d.structures import InstanceSample

DECODING_THREADS = 4  # in each loader worker; with one, a GPU would wait for its images


@TRANSFORMS.register_module()
class LoadImages:
    """Add the observed frames' images, resized and cropped, with the adjusted intrinsics.

    An image is scaled to the requested width, keeps its bottom rows, and is padded with black. Adds
    `images` (H, C, rows, columns, 3) RGB, `intrinsics`, `world_from_camera` and `valid`. In test
    mode, the images of the previous window are not decoded again.

    Args:
        size: columns and rows.
        extra_width: scale to a width that is larger by a uniform draw from this range of pixels,
            and crop at a random column. One draw serves all images of a window.
        bottom: the fraction of an image's height that is first removed from its bottom.
    """

    def __init__(
        self, size: Sequence[int], extra_width: Sequence[float] = (0, 0), bottom: float = 0.0
    ) -> None:
        are_pairs = np.shape(size) == np.shape(extra_width) == (2,)
        if not (are_pairs and min(*size, size[0] + min(extra_width)) > 0 and 0 <= bottom < 1):
            raise Occ4dError(
                f"LoadImages has size={size}, extra_width={extra_width} and bottom={bottom}. Give "
                "(columns, rows), a range that leaves some width, and a fraction in [0, 1)."
            )
        self.size, self.extra_width, self.bottom = tuple(size), extra_width, bottom
        self.last_window: dict[tuple[str, bytes], NDArray] = {}

    def __call__(self, record: Record) -> Record:
        scene, layout, rng = record["drive"], record["layout"], record["rng"]
        columns, rows = self.size
        width = columns + rng.uniform(*self.extra_width)
        left = rng.uniform(0, max(0, width - columns))

        view_shape = layout.history, len(layout.cameras)
        images, valid = (
            np.zeros((*view_shape, rows, columns, 3), np.uint8),
            np.zeros(view_shape, bool),
        )
        intrinsics = np.tile(np.eye(3), (*view_shape, 1, 1))
        world_from_camera = np.repeat(
            record["world_from_ego"][: view_shape[0], None], view_shape[1], axis=1
        )
        cached_images, self.last_window, reads, kept_slots = self.last_window, {}, [], {}
        for camera, channel in enumerate(layout.cameras):
            if channel in record["missing_cameras"]:
                continue
            paths = scene.get_files(channel)
            for step in range(layout.history):
                frame, slot = record["frames"].start + step, (step, camera)
                source_rows, source_columns = scene.get_sensor_field(channel, "image_size")[frame]
                crop = self._crop(source_columns, source_rows, width, left)
                if (key := (paths[frame], crop.tobytes())) in cached_images:
                    images[slot] = cached_images[key]
                else:
                    reads.append((images[slot], paths[frame], (source_columns, source_rows), crop))
                if record["in_order"] and step:
                    kept_slots[key] = slot
                intrinsics[slot] = crop @ scene.get_sensor_field(channel, "intrinsics")[frame]
                world_from_camera[slot] = scene.get_sensor_field(channel, "world_from_sensor")[
                    frame
                ]
                valid[slot] = True
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            list(pool.map(lambda arguments: _read_into(*arguments), reads))
        # Copies, since a later transform may write to the images.
        self.last_window = {key: images[slot].copy() for key, slot in kept_slots.items()}
        return record | dict(
            images=images, intrinsics=intrinsics, world_from_camera=world_from_camera, valid=valid
        )

    def fit(self, image: NDArray | str | PathLike, out: NDArray) -> NDArray:
        """Crop an RGB array or file into `out` as in test mode.

        Return the (3, 3) pixel transform.
        """
        if not isinstance(image, np.ndarray):
            size = read_image_size(image)
            crop = self._crop(*size, self.size[0], 0)
            _read_into(out, str(image), size, crop)
            return crop
        crop = self._crop(image.shape[1], image.shape[0], self.size[0], 0)
        factor = max(n for n in (1, 2, 4, 8) if n == 1 or n * crop[0, 0] <= 1)  # as a JPEG's draft
        pixels = np.asarray(Image.fromarray(image).reduce(factor)) if factor > 1 else image
        cv2.warpAffine(
            pixels, (crop @ _build_resize_matrix(factor, factor))[:2], out.shape[1::-1], out
        )
        return crop

    def _crop(self, columns: int, rows: int, width: float, left: float) -> NDArray:
        scale = width / columns
        return _build_resize_matrix(
            scale, scale, left, round(scale * rows * (1 - self.bottom)) - self.size[1]
        )


def _build_resize_matrix(
    scale_x: float, scale_y: float, left: float = 0, top: float = 0
) -> NDArray:
    """Return the (3, 3) transform of pixel centres under a resize and then a crop."""
    return np.array(
        [[scale_x, 0, (scale_x - 1) / 2 - left], [0, scale_y, (scale_y - 1) / 2 - top], [0, 0, 1]]
    )


def _read_into(out: NDArray, path: str, size: tuple[int, int], out_from_source: NDArray) -> None:
    pixels, decoded_scale = read_image(path, size, out_from_source[0, 0])
    out_from_pixels = out_from_source @ _build_resize_matrix(1 / decoded_scale, 1 / decoded_scale)
    cv2.warpAffine(pixels, out_from_pixels[:2], out.shape[1::-1], out)


@TRANSFORMS.register_module()
class LoadInstances:
    """Add `instances` from the data set's `labels`, and `boxed` if they are bbox-aware.

    A data set without the future has no labels.
    """

    def __call__(self, record: Record) -> Record:
        if not record["with_future"]:
            return record
        labels, window = record["labels"], (record["drive"], record["frames"], record["layout"])
        boxed = dict(boxed=labels.build_box_masks(*window)) if labels.bbox_aware else {}
        return record | dict(instances=labels(*window), **boxed)


@TRANSFORMS.register_module()
class LoadBoxes:
    """Add the true `boxes` of the observed frames, for the baselines that start from them."""

    def __call__(self, record: Record) -> Record:
        history = record["layout"].history
        tracks, _ = record["labels"].observe(record["drive"], record["frames"], record["layout"])
        tracks = tracks[tracks.exists[:, history - 1]]
        past = dict(poses=tracks.poses[:, :history], exists=tracks.exists[:, :history])
        return record | dict(boxes=dict(past, ids=tracks.ids, sizes=tracks.sizes))


@TRANSFORMS.register_module()
class PackCameraInputs:
    """Split a record into the model's `inputs` and a data sample with the ground truth."""

    def __call__(self, record: Record) -> Record:
        meta = {key: record[key] for key in WINDOW_KEYS if key in record}
        truth = {f"gt_{key}": record[key] for key in ("instances", "boxed") if key in record}
        sample = InstanceSample(metainfo=meta | {"random_value": record["rng"].random()}, **truth)
        arrays = dict(record.get("boxes", {}))
        arrays["world_from_ego"] = record["world_from_ego"][: record["layout"].history]
        for key in ("images", "intrinsics", "world_from_camera", "valid"):
            arrays |= {key: record[key]} if key in record else {}
        inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return dict(inputs=inputs, data_samples=sample)
