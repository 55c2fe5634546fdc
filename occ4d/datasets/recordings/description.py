"""The schema of `recording.json`, which all drives share, and the names of their files."""

from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from occ4d.datasets.checks import limits
from occ4d.datasets.labels.colours import get_colour
from occ4d.datasets.readers.nuscenes_index import is_pinhole
from occ4d.datasets.readers.occ3d import to_pose_record
from occ4d.datasets.readers.occ3d_classes import COLOURS
from occ4d.datasets.readers.scenes import check_names
from occ4d.errors import Occ4dError
from occ4d.fileio.files import read_json
from occ4d.geometry.grid import Grid, parse_voxel_size

DESCRIPTION, POSES, BOXES = "recording.json", "poses.csv", "boxes.csv"
IMPORT_RECORD = "import.json"  # in the directory of a scene that `occ4d import` wrote
FREE = "free"
HINT = "Write it as docs/reference/recordings.md describes."

Byte = Annotated[int, Field(ge=0, le=255)]
Side = Annotated[int, Field(gt=0, le=limits.MAX_IMAGE_SIDE)]
Offset = Annotated[float, Field(ge=-limits.MAX_SENSOR_OFFSET, le=limits.MAX_SENSOR_OFFSET)]
Row3 = tuple[float, float, float]
Row4 = tuple[float, float, float, Offset]


def format_token(frame: int) -> str:
    return f"{frame:06d}"


def get_label_path(token: str) -> str:
    """Return the path of a frame's labels, relative to its drive's directory."""
    return f"labels/{token}.npz"


def get_scan_path(token: str) -> str:
    """Return the path of a frame's LiDAR scan, relative to its drive's directory."""
    return f"scans/{token}.npz"


def validate_file_name(name: str) -> str:
    """Return `name`. Raise ValueError unless it is a directory name that readers don't skip."""
    check_names(name)
    if name.startswith("."):
        raise ValueError("a name can't start with a dot")
    return name


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Camera(_StrictModel):
    """A pinhole camera: x right, y down, z forward. `size` is columns and rows."""

    size: tuple[Side, Side]
    intrinsics: tuple[Row3, Row3, Row3]
    ego_from_camera: tuple[Row4, Row4, Row4, Row4]
    format: Literal["jpg", "png"] = "jpg"

    @model_validator(mode="after")
    def _validate_camera(self) -> "Camera":
        if not limits.is_valid_image_size(self.size):
            raise ValueError(f"its size {self.size} must have {limits.IMAGE_SIZE_LIMITS}")
        to_pose_record(self.ego_from_camera)
        if not is_pinhole(np.array(self.intrinsics)):
            raise ValueError("its intrinsics must be in pixels, without skew")
        return self

    def get_image_path(self, name: str, token: str) -> str:
        return f"images/{name}/{token}.{self.format}"


class Description(_StrictModel):
    """The content of `recording.json`. docs/reference/recordings.md describes the fields."""

    format_version: Literal[1] = 1
    grid: Grid
    classes: list[str] = Field(min_length=2, max_length=255)
    frame_rate: float = Field(ge=limits.MIN_FRAME_RATE, le=limits.MAX_FRAME_RATE)
    movable: list[str] = Field(default_factory=list)
    colours: dict[str, tuple[Byte, Byte, Byte]] = Field(default_factory=dict)
    lidar: tuple[Offset, Offset, Offset] = (0.0, 0.0, 0.0)
    cameras: dict[Annotated[str, AfterValidator(validate_file_name)], Camera] = Field(
        default_factory=dict, max_length=limits.MAX_CAMERAS
    )

    @field_validator("grid", mode="before")
    @classmethod
    def _parse_voxel_size(cls, grid: Any) -> Any:
        if isinstance(grid, dict) and "voxel_size" in grid:
            return grid | dict(voxel_size=parse_voxel_size(grid["voxel_size"]))
        return grid

    @field_validator("classes")
    @classmethod
    def _end_with_free(cls, classes: list[str]) -> list[str]:
        if classes[-1] != FREE or len(set(classes)) < len(classes):
            raise ValueError(f"must be distinct names, the last of which is {FREE!r}")
        return classes

    @field_validator("cameras")
    @classmethod
    def _sort_by_name(cls, cameras: dict[str, Camera]) -> dict[str, Camera]:
        return dict(sorted(cameras.items()))  # models number them, and JSON's keys have no order

    @model_validator(mode="after")
    def _validate_class_names(self) -> "Description":
        if unknown := {*self.movable, *self.colours} - set(self.classes):
            raise ValueError(f"`movable` or `colours` names {min(unknown)!r}, which is no class")
        if self.classes[-1] in self.movable:
            raise ValueError(f"`movable` names {self.classes[-1]!r}, which is free space")
        return self

    @property
    def objects(self) -> list[str]:
        """The classes that camera models forecast by default."""
        return self.movable or self.classes[:-1]

    def get_metainfo(self) -> dict[str, Any]:
        """Return the `metainfo` of a data set of its grids. Occ3D's classes keep their colours."""
        colours = COLOURS | self.colours
        unused = [colour for name, colour in COLOURS.items() if name not in self.classes]
        fallback_colours = chain(unused[:0:-1], map(get_colour, count()))  # the first is black
        return dict(
            classes=tuple(self.classes),
            movable=tuple(self.movable),
            palette=tuple(colours.get(name) or next(fallback_colours) for name in self.classes),
            grid=asdict(self.grid),
            frame_period=1 / self.frame_rate,
            lidar=self.lidar,
        )


def is_recording_root(root: str | Path) -> bool:
    return (Path(root).expanduser() / DESCRIPTION).exists()


def read_description(root: str | Path) -> Description:
    path = Path(root).expanduser() / DESCRIPTION
    return parse_description(read_json(path, HINT), str(path))


def parse_description(content: Any, source: str) -> Description:
    try:
        description = Description.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        prefix = f"{key}: " if key else ""
        raise Occ4dError(f"{source}: {prefix}{problem}. {HINT}") from None
    description.grid.check(f"{source}: grid")
    return description
