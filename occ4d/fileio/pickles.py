"""Read untrusted pickles without executing code from them.

A file can call only the substitutes below. NumPy's reconstructors trust their arguments, and would
interpret raw bytes as object pointers, so they receive only validated values.
"""

import math
import pickle
import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from occ4d.errors import Occ4dError
from occ4d.fileio.pickle_limits import find_limit_violation

MAX_FILE_BYTES = 2**33  # the largest train pickles take 2 GB
MAX_EMPTY_ROWS = 2**12  # of an array without elements, which the file's size doesn't bound
_TYPE_CODE = re.compile(r"[biufcSUO]\d{1,6}")  # numbers, text and objects; no records or dates


class _UnsupportedContentError(Exception):
    """Raised for disallowed content, which the message describes."""


def read_pickle(path: Path) -> Any:
    """Load plain values, containers and NumPy arrays. NumPy scalars become Python scalars."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _UnsupportedContentError(f"more than {MAX_FILE_BYTES >> 30} GiB")
        with path.open("rb") as file:
            if excess := find_limit_violation(np.asarray(np.memmap(path, mode="r"))):
                raise _UnsupportedContentError(excess)
            return _Unpickler(file).load()
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. Restore it from the download.") from None
    except _UnsupportedContentError as error:
        raise Occ4dError(
            f"{path} contains {error}, which is not read. Save it with only plain containers, "
            "numbers, text and NumPy arrays."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Occ4dError(
            f"{path} is truncated or is not a pickle ({error!r:.100}). Download it again."
        ) from None


class _Dtype:
    """A dtype that accepts a type code and a byte order from the file, but no flags or fields."""

    def __init__(self, code: str, *_: object) -> None:
        if not _TYPE_CODE.fullmatch(code):
            raise _UnsupportedContentError(f"an array of type {code!r:.40}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    """An array that is filled once, and only with as many elements as the file contains."""

    def __setstate__(self, state: Any) -> None:
        _, shape, pickled_dtype, fortran, content = state
        if (
            self.size
            or type(pickled_dtype) is not _Dtype
            or any(type(n) is not int or n < 0 for n in shape)
        ):
            raise _UnsupportedContentError("a malformed array")
        dtype, count = pickled_dtype.dtype, math.prod(shape)
        if not count and math.prod(takewhile(bool, shape)) > MAX_EMPTY_ROWS:
            raise _UnsupportedContentError(f"an empty array of more than {MAX_EMPTY_ROWS} rows")
        content_type, length = (list, count) if dtype.hasobject else (bytes, count * dtype.itemsize)
        if type(content) is not content_type or len(content) != length or (count and not length):
            raise _UnsupportedContentError(
                "an array whose content does not match its shape and type"
            )
        super().__setstate__((1, tuple(shape), dtype, bool(fortran), content))  # type: ignore[arg-type]
        # Otherwise the file could assign to it, with indices that broadcast.
        self.flags.writeable = False


def _create_empty_array(*_: object) -> _Array:
    return _Array(0, np.uint8)


def _from_buffer(
    content: bytes, pickled_dtype: _Dtype, shape: tuple, order: str, axes: tuple | None = None
) -> np.ndarray:
    array = _create_empty_array()
    array.__setstate__((1, shape, pickled_dtype, order == "F", _to_bytes(content)))
    return array if axes is None else array.transpose(axes)


def _decode_scalar(pickled_dtype: _Dtype, content: bytes) -> Any:
    return _from_buffer(content, pickled_dtype, (), "C").item() if content else ""


def _to_bytes(content: str | bytes | bytearray = b"", _encoding: object = None) -> bytes:
    """Convert `content` to bytes. Protocol 2 encodes bytes as Latin-1 text."""
    return content.encode("latin1") if isinstance(content, str) else b"".join([content])


def _create_mapping(*_: object) -> dict:
    return {}  # the items follow in the file


_NUMPY: dict[str, Callable] = {
    "multiarray._reconstruct": _create_empty_array,
    "multiarray.scalar": _decode_scalar,
    "numeric._frombuffer": _from_buffer,
}
_BUILTINS: dict[str, Callable] = {
    **{builtin_type.__name__: builtin_type for builtin_type in (set, frozenset, complex)},
    **dict.fromkeys(("list", "dict"), _create_mapping),  # named only as a defaultdict's factory
    "bytes": _to_bytes,
    "bytearray": _to_bytes,
}
_SUBSTITUTES: dict[str, Callable] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _create_empty_array,
    "_codecs.encode": _to_bytes,
    "collections.OrderedDict": _create_mapping,
    "collections.defaultdict": _create_mapping,
    # NumPy 2 renamed its core, and protocol 2 keeps Python 2's name for the built-ins.
    **{f"numpy.{core}.{name}": _NUMPY[name] for core in ("core", "_core") for name in _NUMPY},
    **{f"{m}.{name}": _BUILTINS[name] for m in ("builtins", "__builtin__") for name in _BUILTINS},
}


class _ImmutableFunction:
    """A wrapper that prevents a pickle from setting the attributes of a function."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __call__(self, *arguments: object) -> Any:
        return self.function(*arguments)

    def __setstate__(self, state: object) -> None:
        raise _UnsupportedContentError("a change to a function")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> _ImmutableFunction:
        if (full_name := f"{module}.{name}") not in _SUBSTITUTES:
            raise _UnsupportedContentError(f"{full_name!r:.100}")
        return _ImmutableFunction(_SUBSTITUTES[full_name])
