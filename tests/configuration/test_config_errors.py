"""Config files as editors save them, and wrong values: the right result, or one line."""

import re
from pathlib import Path

import pytest

from occ4d import config_path
from occ4d.configuration.resolver import resolve_config
from occ4d.errors import Occ4dError

BASE = f"_base_ = [{config_path('rigid-warp')!r}]\n"
TEXT = f"# 学习率\n{BASE}model = dict(\n    trajectory='predicted',\n)\n"


@pytest.fixture(params=["config", "base"])
def write_config_file(request):
    """Write `edited.py`, and return it or a config that inherits from it."""

    def write(content):
        Path("edited.py").write_bytes(content if isinstance(content, bytes) else content.encode())
        Path("child.py").write_text("_base_ = ['edited.py']")
        return "edited.py" if request.param == "config" else "child.py"

    return write


def test_a_byte_order_mark_and_crlf_change_nothing(write_config_file):
    expected = resolve_config(write_config_file(TEXT)).to_dict()
    actual = resolve_config(write_config_file(TEXT.replace("\n", "\r\n").encode("utf-8-sig")))
    assert actual.to_dict() == expected and actual.model.trajectory == "predicted"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("gbk"), r"edited\.py is not UTF-8 text\. Save it as UTF-8"),
        (TEXT.encode("utf-16"), r"edited\.py is not UTF-8 text"),
        (BASE.encode("utf-16-le"), r"edited\.py is not UTF-8 text"),
        (f"import numpy as np\n{BASE}", r"edited\.py starts with an import.* Remove the import"),
        (f"{BASE}model = dict(a=\u201cb\u201d)", r"invalid character .* line 2 of edited\.py"),
        (f"{BASE}lr = 1 / 0", r"division by zero \(line 2 of .*edited\.py\)"),
        (f"{BASE}lr = _base_.missing", r"no attribute 'missing' \(line 2 of .*edited\.py\)"),
        (f"{BASE}custom_imports = dict(imports=['absent'])", "absent.* set PYTHONPATH"),
        ("_base_ = ['edited.py']", "inherit from each other"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "_base_" not in value else "",
)
def test_an_unreadable_file_is_named_with_the_cause(content, message, write_config_file, fails):
    fails(message, "test", write_config_file(content))


def test_an_import_below_the_base_works():
    Path("edited.py").write_text(f"{BASE}import numpy as np\nrandomness = dict(seed=np.intp(3))")
    assert resolve_config("edited.py").randomness.seed == 3


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("model.layout.future", "x", "an integer from 1 to 1,000"),
        ("model.layout.history", 2.5, "an integer from 1"),
        ("model.layout.num_classes", 300, "an integer from 2 to 255"),
        ("model.layout.grid.shape", (200, 200), "a list of 3 items"),
        ("model.layout.grid.voxel_size", 0, "a positive number"),
        ("model.layout", 3, "a dict"),
        ("model.channels", -1, "an integer from 1"),
        ("model.refinement.dropout", 2, "a number from 0 to 1"),
        ("model.stream", "no", "True or False"),
        ("model.type", None, "the name of a registered type"),
        ("test_dataloader.dataset.future", 10**9, "an integer from 1 to 1,000"),
        ("train_dataloader.batch_size", 0, "an integer from 1"),
        ("train_dataloader", "x", "a dict"),
        ("train_cfg.val_interval", 0, "an integer of at least 1"),
        ("optim_wrapper.optimizer.lr", "1e-3x", "a number of at least 0"),
        ("default_hooks.checkpoint.interval", "x", "a number"),
        ("randomness.seed", -1, "an integer from 0"),
    ],
)
def test_a_wrong_value_is_named_with_the_valid_ones(key, value, expected):
    message = re.escape(f"{key} is {value!r}. Set it to {expected}")
    with pytest.raises(Occ4dError, match=f"^{message}"):
        resolve_config("gast-tiny", {key: value})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("param_scheduler.0.end=0", "LinearLR rejects its settings: end should be larger"),
        ("param_scheduler.7.end=1", r"Can't apply param_scheduler\.7\.end"),
        ("val_cfg=None", "only some of val_dataloader, val_cfg, and val_evaluator"),
        ("optim_wrapper.type=Wrapper", "the type Wrapper, which is not registered"),
    ],
)
def test_a_value_that_mmengine_rejects_takes_one_line(
    option, message, config, root, fails, quick_runner
):
    fails(message, "train", config, "--data-root", root, "--cfg-options", option)


def test_values_that_mmengine_documents_are_accepted():
    options = {"default_hooks.checkpoint.max_keep_ckpts": -1, "train_cfg.max_iters": 1e4}
    resolve_config("gast-tiny", options | {"val_dataloader.dataset.indices": -1})


def test_an_incomplete_grid_names_the_missing_key():
    with pytest.raises(Occ4dError, match=r"Set test_dataloader\.dataset\.metainfo\.grid\.shape"):
        resolve_config("rigid-warp", {"test_dataloader.dataset.metainfo.grid.voxel_size": 0.2})
