"""The pickle reader, against Python's unpickler and on files that it must reject."""

import os
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest

from occ4d.errors import Occ4dError
from occ4d.fileio import pickles
from occ4d.fileio.pickles import read_pickle

RECONSTRUCT = np.zeros(1).__reduce__()[:2]
SCALAR = np.float32(0).__reduce__()[0]
BLOCK = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = [
    *(BLOCK, BLOCK.T, BLOCK[:, ::2], BLOCK.transpose(1, 0, 2), BLOCK.astype(">i2"), BLOCK > 5),
    *(np.zeros((0, 7)), np.array(3), np.array(["car", "büs"]), np.array([None, "a", 1.5])),
]


class Call:
    """Is pickled as a call of a function, and then perhaps a state for its result."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def read(content):
    Path("file.pkl").write_bytes(content)
    return read_pickle(Path("file.pkl"))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_and_arrays_round_trip(protocol):
    plain = [None, 2**70, 1j, "é", b"", b"\xff", bytearray(b"a"), (1, [2]), {3}, frozenset({4})]
    plain += [OrderedDict(a=1), defaultdict(list, b=[2])]
    plain += [np.float32(0.5), np.int64(-3), np.bool_(False), np.str_("car"), np.str_("")]
    values, arrays = read(pickle.dumps((plain, ARRAYS), protocol))
    assert values == plain
    for actual, expected in zip(arrays, pickle.loads(pickle.dumps(ARRAYS)), strict=True):
        assert actual.shape == expected.shape and actual.tolist() == expected.tolist()


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_both_numpy_versions_are_read(core):
    content = pickle.dumps([BLOCK, np.int8(3)], 2).replace(b"numpy._core", b"numpy.core")
    block, number = read(content.replace(b"numpy.core", core))
    assert block.tolist() == BLOCK.tolist() and number == 3


@pytest.mark.parametrize("name", ["mmdet3d_v2_one_sample", "world-nuscenes_mini_infos_val"])
def test_real_pickles_equal_pythons_reading(samples, name):
    path = samples / f"infos/{name}.pkl"
    np.testing.assert_equal(read_pickle(path), pickle.loads(path.read_bytes()))


def test_nothing_is_run():
    with pytest.raises(Occ4dError, match=r"file.pkl contains '\w+.mkdir'"):
        read(pickle.dumps(dict(infos=[Call(os.mkdir, ("made",))])))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Path("a"), "pathlib"),
        (np.zeros(2, "f4,O"), "array of type 'V"),
        (Call(*RECONSTRUCT, (1, (1,), np.dtype("O"), False, bytes(8))), "does not match"),
        (Call(*RECONSTRUCT, (1, (9,), np.dtype("O"), False, [1])), "does not match"),
        (Call(*RECONSTRUCT, (1, (2**40,), np.dtype("f8"), False, bytes(8))), "does not match"),
        (Call(*RECONSTRUCT, (1, (-1, -1), np.dtype("u1"), False, b"a")), "malformed"),
        (Call(SCALAR, (np.dtype("O"), bytes(8))), "does not match"),
        (Call(bytearray, (2**40,)), "not a pickle"),
    ],
)
def test_other_content_is_rejected(value, message):
    with pytest.raises(Occ4dError, match=f"file.pkl.*{message}"):
        read(pickle.dumps(value))


def test_numpys_constructors_take_nothing_from_the_file():
    assert read(pickle.dumps(Call(np.ndarray, ((1,), "O", bytes(8))))).size == 0
    flagged = Call(np.dtype, ("u8", False, True), (3, "<", None, None, None, -1, -1, 63))
    array = read(pickle.dumps(Call(*RECONSTRUCT, (1, (1,), flagged, False, bytes(8)))))
    assert not array.dtype.hasobject
    with pytest.raises(Occ4dError, match="change to a function"):
        read(b"\x80\x02cnumpy\ndtype\n}b.")


def test_damaged_and_oversized_files_are_named(monkeypatch):
    complete = pickle.dumps(ARRAYS)
    for content in (b"", b"{}", complete[:-40]):
        with pytest.raises(Occ4dError, match=r"file.pkl is truncated"):
            read(content)
    monkeypatch.setattr(pickles, "MAX_FILE_BYTES", 100)
    with pytest.raises(Occ4dError, match="more than"):
        read(complete)
