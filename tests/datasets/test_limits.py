"""Files that would cost far more memory or stack than their size suggests."""

import io
import json
import os
import pickle
import resource
import struct
import sys
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from occ4d.datasets.labels.observed import read_occupancy
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.errors import Occ4dError
from occ4d.fileio.archives import open_archive
from occ4d.fileio.files import MAX_NESTING, read_json
from occ4d.fileio.pickles import read_pickle
from tests.fileio.test_pickles import RECONSTRUCT, Call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@contextmanager
def raises_within_memory_limit(message):
    """Expect an Occ4dError that matches `message`, with at most 256 MB of additional memory."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, limits[1]))
    try:
        with pytest.raises(Occ4dError, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def build_header(length):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), dict(descr="|u1", fortran_order=False, shape=(length,))
    )
    return file.getvalue()


def write_member(content, **declared):
    """Write an archive of `content`, whose directory entry has the `declared` attributes."""
    with zipfile.ZipFile("file.npz", "w") as archive:
        archive.writestr("a.npy", content)
        for key, value in declared.items():
            setattr(archive.filelist[0], key, value)


def write_zeros(start, megabytes):
    """Write a member that decompresses to `start` and `megabytes` of zeros, from one block."""
    compressor = zlib.compressobj(wbits=-15)
    first, block = (
        compressor.compress(part) + compressor.flush(zlib.Z_FULL_FLUSH)
        for part in (start, bytes(10**6))
    )
    size = len(start) + megabytes * 10**6
    content = first + block * megabytes + compressor.flush()
    write_member(content, compress_type=zipfile.ZIP_DEFLATED, file_size=size)


def read_member():
    with open_archive("file.npz", "Hint.") as archive:
        return archive.read("a", [None])


@pytest.mark.parametrize(
    ("start", "megabytes", "message"),
    [
        (build_header(50 * 10**9), 50_000, "would unpack to more than 8 GiB"),
        (build_header(3 * 10**9), 3000, "of more than 2 GiB"),
        (build_header(8), 1000, "not as long as its header specifies"),
        (b"\x93NUMPY\2\0" + struct.pack("<I", 10**9), 1000, "no array header"),
    ],
    ids=["50 GB", "large array", "short header", "giant header"],
)
def test_an_archive_bomb_is_rejected(start, megabytes, message):
    write_zeros(start, megabytes)
    with raises_within_memory_limit(f"file.npz .*{message}.*Hint"):
        read_member()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({}, "not as long as its header specifies"),
        (dict(file_size=128 + 10**9, compress_size=128 + 10**9), "not as long|corrupt"),
        (dict(compress_type=zipfile.ZIP_BZIP2), "unsupported compression"),
        (dict(flag_bits=1), "encrypted"),
    ],
)
def test_an_archive_with_false_metadata_is_rejected(declared, message):
    write_member(build_header(10**9) + bytes(8192), **declared)
    with raises_within_memory_limit(message):
        read_member()


def test_an_npy_file_with_a_giant_header_is_rejected():
    Path("file.npy").write_bytes(b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1))
    with raises_within_memory_limit("no array header"):
        read_occupancy("file.npy", [4])


def build_doubling_tuple(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return value


def build_top_down_pickle(depth):
    """Pickle nested lists that are each filled only after they are added to their parent."""
    links = (b"h" + bytes([n]) + b"]q" + bytes([n + 1]) + b"a" for n in range(depth))
    return b"\x80\2]q\0" + b"".join(links) + b"."


TEXT = "x" * 10**6
PICKLES = dict(
    memo_index=(b"\x80\2Nr" + struct.pack("<I", 2**31) + b".", "out of order"),
    memo_index_as_text=(b"Np2000000000\n.", "opcodes that"),
    length=(b"\x80\4\x8e" + struct.pack("<Q", 2**36) + b".", "past its end"),
    bytearray=(b"\x80\5\x96" + struct.pack("<Q", 2**36) + b".", "past its end"),
    frame=(b"\x80\4\x95" + struct.pack("<Q", 2**36) + b"N.", "past its end"),
    overrun_frame=(b"\x80\4\x95" + struct.pack("<Q", 2) + b"C\3abc.", "past its end"),
    deep_key=(b"\x80\2})" + b"\x85" * 10**6 + b"Ns.", "nested more than 64 deep"),
    top_down=(build_top_down_pickle(200), "contains itself"),
    doubling=(pickle.dumps(build_doubling_tuple(50)), "expand to more than"),
    copies=(pickle.dumps([Call(bytes, (TEXT, "latin1")) for _ in range(999)]), "expand to more"),
    empty_rows=(
        pickle.dumps(Call(*RECONSTRUCT, (1, (2**40, 0), np.dtype("u1"), False, b""))),
        "an empty array of more than",
    ),
)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_bomb_is_rejected(name):
    Path("file.pkl").write_bytes(pickle.dumps(1))
    assert read_pickle(Path("file.pkl")) == 1  # and the scanner is compiled before the cap
    Path("file.pkl").write_bytes(PICKLES[name][0])
    with raises_within_memory_limit(f"file.pkl.*{PICKLES[name][1]}"):
        read_pickle(Path("file.pkl"))


def test_json_is_limited_in_depth_and_size():
    path, value = Path("file.json"), ['[[{"' * 99, "\\", '\\"]']
    for level in range(MAX_NESTING - 1):
        value = [[], value] if level % 2 else {"]}": value}
    path.write_text(json.dumps(value))
    assert read_json(path) == value
    for text in (json.dumps([value]), "[" * 10**6):
        path.write_text(text)
        with raises_within_memory_limit("nested more than 64 deep"):
            read_json(path)
    os.truncate(path, 2**33)  # sparse
    with raises_within_memory_limit("larger than 4 GiB"):
        read_json(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(shape=(4096, 4096, 4096)), "more than 134,217,728 voxels"),
        (dict(shape=(20, 20)), "three positive counts"),
        (dict(voxel_size=0), "positive voxel size"),
    ],
)
def test_an_impossible_grid_is_rejected(root, change, message):
    with raises_within_memory_limit(f"metainfo.grid.*{message}"):
        Occ3DDataset(root, metainfo=dict(grid=Occ3DDataset.METAINFO["grid"] | change))
