"""NumPy arrays as compact JSON values, for the fields of pydantic models."""

import base64
import math
import zlib
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

_MAX_BYTES = 2**30  # of one unpacked array
_DTYPES = ("|b1", "<i4", "<i8", "<f4", "<f8")


def pack_array(array: NDArray) -> dict[str, Any]:
    if array.dtype.kind in "iu":
        array = array.astype("<i4" if np.abs(array).max(initial=0) < 2**31 else "<i8")
    elif array.dtype.str not in _DTYPES:
        array = array.astype("<f8")
    data = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return dict(dtype=array.dtype.str, shape=list(array.shape), data=data)


def unpack_array(packed: Any) -> NDArray:
    """Invert `pack_array`, with integers as int64. An array is returned as it is."""
    if isinstance(packed, np.ndarray):
        return packed
    try:
        dtype, shape = np.dtype(_DTYPES[_DTYPES.index(packed["dtype"])]), packed["shape"]
        byte_count = math.prod(map(int, shape)) * dtype.itemsize
        if not 0 <= byte_count <= _MAX_BYTES:
            raise ValueError
        decompressor = zlib.decompressobj()
        data = decompressor.decompress(base64.b64decode(packed["data"]), byte_count + 1)
        if not decompressor.eof:  # so the checksum was not verified
            raise ValueError
        array = np.frombuffer(data, dtype).reshape(shape)
    except (KeyError, TypeError, ValueError, OverflowError, zlib.error):
        raise ValueError("should be a packed array of at most 1 GiB") from None
    return array.astype(np.int64 if dtype.kind == "i" else dtype)


Array = Annotated[NDArray[Any], PlainValidator(unpack_array), PlainSerializer(pack_array)]
