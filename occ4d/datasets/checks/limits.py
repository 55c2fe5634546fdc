"""Limits on the numbers that data files declare. See docs/reference/data.md."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_CAMERAS = 64
MAX_IMAGE_SIDE = 2**14  # pixels
MAX_IMAGE_PIXELS = 2**26
MAX_ASPECT_RATIO = 16  # images are resized by their width, so this bounds the resized height
MAX_INTRINSIC = 1e6  # pixels
MIN_FRAME_RATE, MAX_FRAME_RATE = 0.01, 1000.0  # Hz
MAX_FRAME_DIGITS = 20  # a frame may be numbered by its Unix time in nanoseconds
MAX_POSITION = 1e8  # metres along each axis; Earth-centred coordinates reach 6.4e6
MAX_SENSOR_OFFSET = 1e3  # metres from the ego's origin
MAX_BOX_SIDE = 1e3  # metres
MAX_WINDOW_BOX_VOXELS = 2**28  # in the axis-aligned hulls of all boxes of one window
MAX_NAME_LENGTH = 255  # of a token or a name; NumPy pads a column to its longest value
MAX_PATH_LENGTH = 1024
MAX_CATEGORIES = 2**15 - 1  # `BOX` stores the index in 16 bits
MAX_TEXT_BYTES = 2**30  # of a CSV or pose file
MAX_SWEEP_BYTES = 2**28

IMAGE_SIZE_LIMITS = (
    f"at most {MAX_IMAGE_SIDE:,} pixels a side, {MAX_IMAGE_PIXELS // 10**6} megapixels and an "
    f"aspect ratio of {MAX_ASPECT_RATIO}"
)


def is_valid_image_size(sizes: ArrayLike) -> NDArray[np.bool_]:
    """Return (...) whether (..., 2) image sides in pixels, in either order, are within limits."""
    short, long = np.moveaxis(np.sort(np.asarray(sizes, float).clip(0, 2**31)), -1, 0)
    is_small = (long <= MAX_IMAGE_SIDE) & (short * long <= MAX_IMAGE_PIXELS)
    return is_small & (short >= 1) & (long <= MAX_ASPECT_RATIO * short)
