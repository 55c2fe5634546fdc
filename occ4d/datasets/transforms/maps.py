"""Loading the raster map around a window."""

from occ4d.datasets.readers.maps import read_map
from occ4d.datasets.transforms.occupancy import MAP_KEYS, Record
from occ4d.registry import TRANSFORMS


@TRANSFORMS.register_module()
class LoadMap:
    """Add the `RasterMap.crop` around the present pose. It must precede the augmentations."""

    def __init__(self) -> None:
        self.last_source: tuple[str, str] | None = None

    def __call__(self, record: Record) -> Record:
        if (source := (record["source"], record["scene"])) != self.last_source:
            self.last_map, self.last_source = read_map(*source), source
        crop = self.last_map.crop(record["world_from_ego"][record["layout"].history - 1])
        return record | dict(zip(MAP_KEYS, crop, strict=True))
