"""Content hashes of data sets and weights. They do not depend on paths or modification times."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from occ4d.datasets.camera_dataset import NuScenesCameraDataset
from occ4d.datasets.labels.semantic import OCC3D
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.transforms.cameras import LoadImages
from occ4d.datasets.window_dataset import WindowDataset
from occ4d.fileio.archives import open_archive
from occ4d.fileio.caches import get_cache_directory
from occ4d.fileio.files import atomic_path
from occ4d.provenance.record import ContentHashes

MIN_CACHED_BYTES = 2**20  # of one scene's files; fewer are hashed as fast as their cache is read


def hash_values(values: Any) -> str:
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hash_weights(weights: Mapping[str, torch.Tensor]) -> str:
    contents = {
        name: tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        for name, tensor in weights.items()
    }
    return hash_values({name: xxh3_128_hexdigest(array) for name, array in contents.items()})


def hash_scenes(dataset: Any) -> Iterator[tuple[str, ContentHashes]]:
    """Yield the name and hashes of each scene of a data set, also from inside any wrappers."""
    if isinstance(dataset, WindowDataset):
        for scene in dataset.scenes:
            yield scene.name, _hash_scene(dataset, scene)
    elif hasattr(dataset, "dataset"):
        yield from hash_scenes(dataset.dataset)
    else:
        for inner in getattr(dataset, "datasets", ()):
            yield from hash_scenes(inner)


def combine_hashes(scenes: Iterable[tuple[str, ContentHashes]]) -> ContentHashes:
    """Return the hashes of several scenes together. One that no scene has is None."""
    fields = [(name, hashes.model_dump()) for name, hashes in scenes]
    return ContentHashes(
        **{
            key: hash_values(sorted((name, hashes[key] or "") for name, hashes in fields))
            for key in ContentHashes.model_fields
            if any(hashes[key] for _, hashes in fields)
        }
    )


def _hash_scene(dataset: WindowDataset, scene: Any) -> ContentHashes:
    inputs = [scene.tokens, *map(_hash_numbers, [np.diff(scene.times), scene.world_from_ego])]
    masks = None
    if isinstance(dataset, Occ3DDataset):
        label_format, paths = dataset.LABELS, scene.label_paths
        labels = history = _hash_arrays(paths, label_format.labels)
        if dataset.history_root:
            history = _hash_arrays(dataset.history_paths[scene.name], OCC3D.labels)
        if dataset.mask:
            masks = _hash_arrays(paths, label_format.masks[dataset.mask])
        inputs.append(history)
    elif isinstance(dataset, NuScenesCameraDataset):
        boxes = _hash_boxes(scene)
        labels = hash_values([boxes, _hash_files(dataset.labels.get_files(scene))])
        if any(isinstance(step, LoadImages) for step in dataset.pipeline.transforms):
            inputs.append(_hash_files(dataset.get_image_paths(scene)))
            for field in "intrinsics", "world_from_sensor":
                inputs += [
                    _hash_numbers(scene.get_sensor_field(c, field)) for c in dataset.working_cameras
                ]
        else:
            inputs.append(boxes)
    else:
        labels = _hash_files([path for files in dataset.get_files(scene) for path in files.paths])
        inputs.append(labels)
    return ContentHashes(inputs_hash=hash_values(inputs), labels_hash=labels, masks_hash=masks)


def _hash_boxes(scene: Any) -> str:
    """Frame, track and category numbers depend on the other scenes, so they are normalised."""
    boxes = scene.boxes
    tracks = np.unique(boxes["track"], return_inverse=True)[1]
    numbers = [boxes["frame"] - scene.first_frame, tracks, boxes["visibility"]]
    categories = [scene.categories[index] for index in boxes["category"]]
    table = np.column_stack([*numbers, boxes["size"], boxes["pose"]])
    return hash_values([categories, _hash_numbers(table)])


def _hash_numbers(values: Any) -> str:
    """Rounded to 1e-4, so that another machine's last bits give the same hash."""
    return xxh3_128_hexdigest(np.ascontiguousarray(np.round(values, 4) + 0.0))


def _hash_arrays(paths: Sequence[str], name: str) -> str:
    return _hash_files(paths, partial(_read_checksum, name=name), key=name)


def _read_checksum(path: str, name: str) -> Any:
    """A zip file lists the CRC of each uncompressed member, so no array is unpacked."""
    with open_archive(path, OCC3D.hint) as archive:
        entry: zipfile.ZipInfo | None = archive.members.NameToInfo.get(f"{name}.npy")
        return entry and (entry.CRC, entry.file_size)


def _hash_file(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _hash_files(
    paths: Sequence[str], hash_file: Callable[[str], Any] = _hash_file, key: str = "files"
) -> str:
    """Hash those of one scene's files that exist. The cache lasts until one of them changes."""
    stats = {path: Path(path).stat() for path in paths if Path(path).is_file()}
    if sum(stat.st_size for stat in stats.values()) <= MIN_CACHED_BYTES:
        return hash_values(list(map(hash_file, stats)))
    signature = hash_values([(path, s.st_size, s.st_ctime_ns) for path, s in stats.items()])
    cache = get_cache_directory(Path(paths[0])).with_suffix(f".{key}.hash")
    with suppress(OSError, ValueError):
        stored_signature, digest = cache.read_text().split()
        if stored_signature == signature:
            return digest
    digest = hash_values(list(map(hash_file, stats)))
    with suppress(OSError), atomic_path(cache) as temporary_path:
        temporary_path.write_text(f"{signature} {digest}")
    return digest
