"""`occ4d convert-weights` on the authors' keys, and what an ordinary checkpoint can do."""

import json
import os
from pathlib import Path

import pytest
import torch

from occ4d.apis.loading import load_model
from occ4d.cli import main
from occ4d.commands.test import restore_test_config
from occ4d.engine.checkpoints import read_checkpoint

CONVERT = "convert-weights", "gast-release", "published.pth", "--out", "gast.pth"


@pytest.fixture
def tensors(golden):
    entries = json.loads((golden / "gast/keys.json").read_text())["state_dict"]
    return {entry["key"]: torch.ones(()).expand(entry["shape"]) for entry in entries}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder.mid.attn_1.k.bias": None}, r"lacks the key encoder\.mid\.attn_1\.k\.bias"),
        ({"head.weight": torch.ones(1)}, r"unexpected key head\.weight"),
        ({"pos_embed": torch.ones(2500, 128)}, r"\(2500, 128\) under the key pos_embed.*\(1, 2500"),
        ({"plan_out.0.bias": torch.full((128,), torch.nan)}, r"NaN .* key plan_out\.0\.bias"),
        ({"plan_out.0.bias": "text"}, r"no floating-point tensor under the key plan_out\.0\.bias"),
    ],
)
def test_a_wrong_key_is_named(change, message, tensors, fails):
    torch.save({k: v for k, v in (tensors | change).items() if v is not None}, "published.pth")
    fails(f"published.pth .*{message}", *CONVERT)
    assert not Path("gast.pth").exists()


def test_a_file_cannot_run_code(fails):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save(dict(pos_embed=Payload()), "published.pth")
    fails("could run code", *CONVERT)
    assert not Path("created").exists()


def test_only_the_authors_network_converts_and_only_its_own_output_is_replaced(tensors, fails):
    torch.save(dict(model=tensors, epoch=30), "published.pth")
    fails("Convert their file with gast-release", "convert-weights", "gast", *CONVERT[2:])
    fails(r"model\.warp\.padding differs", *CONVERT, "--cfg-options", "model.warp.padding=zeros")
    fails("no published file of RigidWarp", "convert-weights", "rigid-warp", *CONVERT[2:])
    fails("published.pth", *CONVERT[:-1], "published.pth")
    assert main(CONVERT) == main(CONVERT) == 0
    assert read_checkpoint("published.pth")["epoch"] == 30
    fails("already a checkpoint", "convert-weights", "gast-release", "gast.pth", "--out", "b.pth")

    name, config = restore_test_config("gast.pth", None)
    assert name.startswith("gast_release") and load_model(config, "gast.pth").embedding.weight.all()
