"""The error that users can fix."""

DESKTOP_LIBRARIES = r"libGL|libglib|libgthread|libxcb"  # the loader names only the first it misses
NO_LIBGL = (
    "OpenCV needs libGL and other desktop libraries, which this machine lacks. Use its "
    "headless build: pip install --force-reinstall --no-deps opencv-python-headless"
)


class Occ4dError(Exception):
    """Bad input. The message names the file or key and the remedy; commands print it alone."""

    def __init__(self, message: str) -> None:
        # A data loader rebuilds its worker's error from the traceback, which ends in the message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


class ArgumentError(Occ4dError, ValueError):
    """A bad argument of the Python API, which the message names."""
