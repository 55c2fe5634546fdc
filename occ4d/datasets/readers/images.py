"""Decode image files, upright as their EXIF orientation specifies."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from occ4d.datasets.checks.limits import IMAGE_SIZE_LIMITS, is_valid_image_size
from occ4d.errors import Occ4dError

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # these swap rows and columns
_MAX_DRAFT_FACTOR = 8


def read_image(path: str, size: tuple[int, int], scale: float) -> tuple[NDArray, float]:
    """Decode an image of `size` (columns, rows) at `scale` or above.

    Return its RGB pixels and their scale.
    """
    with _open_image(path) as image:
        orientation, (columns, rows) = _get_orientation(image), _get_upright_size(image)
        if (columns, rows) != size:
            hint = "Use the original images."
            if (rows, columns) == size and orientation in _TRANSPOSING_ORIENTATIONS:
                hint = f"Remove its EXIF orientation ({orientation}), or calibrate it upright."
            raise Occ4dError(
                f"{path} is {columns} x {rows}, but its calibration is for {size[0]} x {size[1]}. "
                f"{hint}"
            )
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to white
            raise Occ4dError(f"{path} has more than 8 bits a pixel of grey. Scale it to 8 bits.")
        # A draft pads the right and bottom edges, and a flip would turn that padding into a shift.
        if orientation != 1 and (columns % _MAX_DRAFT_FACTOR or rows % _MAX_DRAFT_FACTOR):
            scale = 1
        # A JPEG decodes faster at a half or a quarter of its size, and that stops aliasing too.
        width, height = image.size
        draft = image.draft("RGB", (math.ceil(width * scale), math.ceil(height * scale)))
        upright = image if orientation == 1 else ImageOps.exif_transpose(image)
        pixels = np.asarray(upright if upright.mode == "RGB" else upright.convert("RGB"))
        return pixels, draft[1][2] / width if draft else 1


def read_index_image(path: str | PathLike) -> NDArray:
    """Return the (rows, columns) values of a grey or paletted image, or of grey saved as RGB."""
    with _open_image(path) as image:
        pixels = np.atleast_3d(np.asarray(image))[..., : 3 if image.mode.startswith("RGB") else 1]
    if (pixels != pixels[..., :1]).any():
        raise Occ4dError(f"{path} has colours. Save it with one index for each pixel.")
    return pixels[..., 0].astype(np.int32)


def read_image_size(path: str | PathLike) -> tuple[int, int]:
    """Return the columns and rows of the upright image."""
    with _open_image(path) as image:
        return _get_upright_size(image)


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow's TIFF reader applies the tag itself
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    is_transposed = _get_orientation(image) in _TRANSPOSING_ORIENTATIONS
    return (image.height, image.width) if is_transposed else image.size


@contextmanager
def _open_image(path: str | PathLike) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if not is_valid_image_size(image.size):
                raise Occ4dError(
                    f"{path} is {image.width} x {image.height}. Use {IMAGE_SIZE_LIMITS}."
                )
            yield image
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. Restore it from the download.") from None
    except Image.DecompressionBombError:
        raise Occ4dError(f"{path} is too large. Use {IMAGE_SIZE_LIMITS}.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise Occ4dError(f"{path} is truncated or corrupt ({error}). Copy it again.") from None
