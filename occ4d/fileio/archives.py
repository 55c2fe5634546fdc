"""Read untrusted `.npz` files, and write them atomically."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path

MAX_ARRAY_BYTES = 2**31  # dense flow at full size, in float64, takes 1.3 GB
MAX_ARCHIVE_BYTES = 2**33  # of all its arrays, unpacked
MAX_HEADER_BYTES = 2**12  # NumPy writes 128
# By compression method. Python decompresses the other methods without a size limit.
_MAX_COMPRESSION_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
INTEGERS, FLAGS, NUMBERS = "iu", "biu", "biuf"  # sets of NumPy's dtype kinds
_KIND_NAMES = {INTEGERS: "integers", FLAGS: "booleans or integers", NUMBERS: "real numbers"}


@dataclass(frozen=True)
class Archive:
    """An open `.npz` file. An array's header is checked before the array is unpacked."""

    path: str | Path
    members: zipfile.ZipFile
    hint: str

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self.members.NameToInfo

    def read(
        self, name: str, shape: Sequence[int | None], dtype_kinds: str = INTEGERS
    ) -> NDArray[Any]:
        """Return the array `name`, which must have `shape`. None in `shape` allows any length."""
        if name not in self:
            raise self.build_error(f"has no array named `{name}`")
        entry = self.members.getinfo(f"{name}.npy")
        if entry.compress_type not in _MAX_COMPRESSION_RATIOS or entry.flag_bits & 1:
            raise self.build_error(
                f"contains `{name}` encrypted, or with an unsupported compression"
            )
        compressed_size = min(entry.compress_size, Path(self.path).stat().st_size)
        with self.members.open(entry) as member:
            stored_shape, dtype, start = read_header(member)
            if len(stored_shape) != len(shape) or any(
                expected_length not in (None, length)
                for expected_length, length in zip(shape, stored_shape, strict=True)
            ):
                expected_shape = str(tuple(shape)).replace("None", "any")
                raise self.build_error(
                    f"contains `{name}` of shape {stored_shape}, where {expected_shape} is needed"
                )
            if dtype.kind not in dtype_kinds:
                raise self.build_error(
                    f"contains `{name}` as {dtype}, not as {_KIND_NAMES[dtype_kinds]}"
                )
            if (size := math.prod(stored_shape) * dtype.itemsize) > MAX_ARRAY_BYTES:
                raise self.build_error(
                    f"contains `{name}` of more than {MAX_ARRAY_BYTES >> 30} GiB"
                )
            if (
                not start + size
                == entry.file_size
                <= compressed_size * _MAX_COMPRESSION_RATIOS[entry.compress_type]
            ):
                raise ValueError(f"`{name}` is not as long as its header specifies")
            member.seek(0)
            return npy.read_array(member)

    def build_error(self, problem: str) -> Occ4dError:
        return Occ4dError(f"{self.path} {problem}. {self.hint}")


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype, int]:
    """Return the shape, dtype and data offset of an `.npy` file, or raise ValueError."""
    # NumPy would read a header of any length that the file specifies.
    head = io.BytesIO(file.read(MAX_HEADER_BYTES))
    try:
        is_version_1 = npy.read_magic(head) == (1, 0)
        shape, _, dtype = (
            npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        )(head)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError):
        raise ValueError(f"no array header in the first {MAX_HEADER_BYTES} bytes") from None
    return shape, dtype, head.tell()


@contextmanager
def open_archive(path: str | Path, hint: str) -> Iterator[Archive]:
    """Open an archive. `hint` is appended to any error message about it."""
    try:
        with zipfile.ZipFile(path) as members:
            archive = Archive(path, members, hint)
            if sum(entry.file_size for entry in members.filelist) > MAX_ARCHIVE_BYTES:
                raise archive.build_error(
                    f"would unpack to more than {MAX_ARCHIVE_BYTES >> 30} GiB"
                )
            yield archive
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. {hint}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        OSError,
        NotImplementedError,
    ) as error:
        problem = _describe_npy_file(path) or f"truncated or corrupt ({error})"
        raise Occ4dError(f"{path} is {problem}. {hint}") from None


def _describe_npy_file(path: str | Path) -> str | None:
    """Describe the file if it is a single `.npy` array instead of an archive."""
    try:
        with Path(path).open("rb") as file:
            shape = read_header(file)[0]
    except (OSError, ValueError):
        return None
    if len(shape) == 2 and shape[1] in (4, 7):
        # SurroundOcc lists x, y, z and nuScenes-Occupancy z, y, x, each on a different grid.
        return (
            f"an .npy file in the sparse (N, {shape[1]}) format, which specifies neither grid nor "
            "axis order. Save a dense [x, y, z] array with np.savez(path, semantics=labels)"
        )
    return f"an .npy file of shape {shape}, not an .npz archive of named arrays"


def write_archive(
    path: str | Path, arrays: Mapping[str, Any], compression: int = zipfile.ZIP_DEFLATED
) -> None:
    """Write `arrays` like `np.savez_compressed`, but atomically and at zlib's fastest level."""
    with (
        atomic_path(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", compression, compresslevel=1) as members,
    ):
        for name, array in arrays.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array), allow_pickle=False)
