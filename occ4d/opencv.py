"""Importing this loads OpenCV, or says what to do about a build that can't be loaded."""

import re

from occ4d.errors import DESKTOP_LIBRARIES, NO_LIBGL, Occ4dError

try:
    import cv2  # noqa: F401
except ImportError as error:
    if not re.search(DESKTOP_LIBRARIES, str(error)):
        raise
    raise Occ4dError(NO_LIBGL) from None
