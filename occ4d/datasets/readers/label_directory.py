"""Find the directory of a data root that contains Occ3D's `<scene>/<token>/labels.npz`."""

from collections.abc import Collection, Iterator
from pathlib import Path

from occ4d.errors import Occ4dError

DEFAULT_NAME = "gts"
# Camera predictions and OpenOcc have the labels' layout. Sensor directories are slow to list.
_SKIPPED_NAMES = ("stc-results", "results", "samples", "sweeps", "lidarseg", "panoptic")


def find_label_directory(root: Path, excluded: Collection[Path] = ()) -> Path:
    """Return `gts/`, or else the only directory with labels one or two levels below `root`.

    Args:
        excluded: directories that are known to contain predictions.
    """
    default = root / DEFAULT_NAME
    # A broken link indicates an unmounted disk, so no other directory may replace it.
    if _contains_labels(default) or (default.is_symlink() and not default.exists()):
        return default
    skipped = {path.resolve() for path in excluded}
    # Keyed by the resolved path, so that a link and its target count once.
    candidates = {path.resolve(): path for path in _iter_label_directories(root, depth=2)}
    paths = [path for target, path in candidates.items() if target not in skipped]
    if len(paths) > 1:
        names = [str(path.relative_to(root)) for path in paths]
        raise Occ4dError(
            f"{root} has labels in {', '.join(names):.120}. Set the data sets' labels_root "
            f"to one, as in --cfg-options test_dataloader.dataset.labels_root={names[0]}."
        )
    return paths[0] if paths else default


def _iter_label_directories(parent: Path, depth: int) -> Iterator[Path]:
    for path in sorted(parent.glob("[!.]*/")):
        if path.name in _SKIPPED_NAMES or path.name.lower().startswith("openocc"):
            continue
        if _contains_labels(path):
            yield path
        elif depth > 1:
            yield from _iter_label_directories(path, depth - 1)


def _contains_labels(directory: Path) -> bool:
    return any(directory.glob("*/*/labels.npz"))
