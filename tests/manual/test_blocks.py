"""Every block of the manual, page by page: `pytest tests/manual/test_blocks.py`.

pages.py says how each kind of block is run, and lists those that only another script can run. The
pages in `AS_WRITTEN` start in an empty directory, and nothing in them is changed. In the others:

- Every data root is one demo world, of a training and a validation drive of ten frames, which
  `occ4d synth` therefore finds written. `mini_val` is its validation drive, and the info pickle
  is made from its annotations. `occ4d demo` writes a world of that size.
- `REPLACED` fills in the placeholders, and moves a forecast into that world. Optional arguments
  are given. A CHECKPOINT is trained on the spot.
- Training stops after one step at batch 1. Its checkpoint is linked under the name that the whole
  schedule would end with. Data sets have one window and no workers.
- Models of the published size are narrowed as in tests/small.py and tests/small_cameras.py.
- tools/dist_*.sh start one rank, without torchrun; tests/cluster starts several.
- `occ4d benchmark` repeats once, and `source .venv/bin/activate` does nothing.

Config snippets are also trained and tested, unless they need mmdet's compiled ops.
"""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest
from mmengine import Config

from occ4d.configuration.resolver import resolve_config
from occ4d.engine.loops import EpochBasedTrainLoop, IterBasedTrainLoop
from occ4d.engine.saving import find_last_checkpoint
from occ4d.synthetic import write_world
from occ4d.tasks import STAGES
from tests.manual.pages import CHECKOUT, PAGES, PageRunner, read_blocks
from tests.support.small import get_small_model_overrides
from tests.support.small_cameras import get_small_camera_overrides

AS_WRITTEN = [
    "docs/how-to/add-a-model.md",
    "docs/how-to/visualize.md",
    "docs/reference/queries.md",
    "docs/tutorials/engineer.md",
    "docs/tutorials/lidar.md",
    "docs/tutorials/own-data.md",
]
SHORTENED = [
    page
    for page in PAGES
    if page not in AS_WRITTEN and any(block.is_runnable for block in read_blocks(page))
]
SIZE = dict(train_scenes=1, val_scenes=1, frames=10)
ROOTS = ["data/demo", "data/nuscenes", "data/waymo"]
REPLACED = {
    r"\[([-A-Z][^]]*)\]": r"\1",
    r"\b(ROOT|DIR)\b|/path/to/(occ3d|nuscenes)": "data/demo",
    r"occ4d import /path/to/log": (
        "occ4d synth raw --parts logs --train-scenes 1 --val-scenes 1 --frames 10; "
        "occ4d import raw/logs/val"
    ),
    r"window_stride=\d+": "window_stride=1",
    r"\bFILE\b": "out.json",
    r"\bCONFIG\b": "lightrocc-tiny",
    r"demo-val-\d+ --frame \d+": "demo-val-0000 --frame 3",
    r"occ4d score /path/to/any/forecasts": (
        "occ4d test rigid-warp --save-predictions saved; occ4d score saved"
    ),
}
APPENDED = dict(
    benchmark=["--repeats", "1"],
    demo=[
        *("--cfg-options", "demo.scene=demo-val-0000", "demo.frame=3"),
        *(f"demo.world.{key}={value}" for key, value in SIZE.items()),
    ],
)


class ShortenedPageRunner(PageRunner):
    def run_bash(self, block):
        text = block.text
        for pattern, replacement in REPLACED.items():
            text = re.sub(pattern, replacement, text)
        super().run_bash(replace(block, text=text))

    def run_config(self, block):
        path = super().run_config(block)
        assert "mmdet." in block.text or self.run_occ4d("ablate", str(path)) == 0

    def run_occ4d(self, command, *arguments):
        if "CHECKPOINT" in arguments:
            name = re.sub("-waymo.*", "", arguments[0])  # those are tested zero-shot
            directory = Path("checkpoints", name)
            assert (
                directory.exists()
                or self.run_occ4d("train", name, "--work-dir", str(directory)) == 0
            )
            arguments = [
                a.replace("CHECKPOINT", find_last_checkpoint(directory)) for a in arguments
            ]
        return super().run_occ4d(command, *arguments, *APPENDED.get(command, ()))


def load_small(name, options=None, *args, **kwargs):
    if isinstance(name, Config):  # a variant of a config that is already small
        return resolve_config(name, options, *args, **kwargs)
    full, small = resolve_config(name), {}
    if "train_cfg" in full:
        small["train_dataloader.batch_size"] = 1
        if not re.search("tiny|demo", str(name)):
            small |= (
                get_small_camera_overrides(name)
                if "labels" in full.test_dataloader.dataset
                else get_small_model_overrides(full)
            )
    for stage in (stage for stage in STAGES if full.get(f"{stage}_dataloader")):
        small |= {f"{stage}_dataloader.dataset.indices": -1, f"{stage}_dataloader.num_workers": 0}
    return resolve_config(name, small | (options or {}), *args, **kwargs)


def run_one_step(loop, run=EpochBasedTrainLoop.run):
    by_steps = isinstance(loop, IterBasedTrainLoop)
    name = f"iter_{loop.max_iters}.pth" if by_steps else f"epoch_{loop.max_epochs}.pth"
    loop._max_iters = loop._max_epochs = 1
    model = run(loop)
    if not (path := Path(loop.runner.work_dir, name)).exists():
        path.hardlink_to(find_last_checkpoint(path.parent))
    return model


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual") / "world"
    write_world(root, **SIZE)
    splits = json.loads((root / "v1.0-demo/splits.json").read_text())
    (root / "v1.0-demo/splits.json").write_text(json.dumps(splits | dict(mini_val=splits["val"])))
    frames = json.loads((root / "annotations.json").read_text())["scene_infos"]["demo-val-0000"]
    infos = [
        dict(token=token, timestamp=int(frame["timestamp"]))
        | dict(occ_path=str(Path(frame["gt_path"]).parent))
        | {f"ego2global_{key}": value for key, value in frame["ego_pose"].items()}
        for token, frame in frames.items()
    ]
    (root / "world-nuscenes_infos_val.pkl").write_bytes(pickle.dumps(dict(infos=infos)))
    return root


@pytest.mark.parametrize("page", AS_WRITTEN)
def test_as_written(page):
    PageRunner().run_page(page)


@pytest.mark.parametrize("page", SHORTENED)
def test_shortened(page, world, monkeypatch, request):
    if page != "docs/tutorials/researcher.md":  # it reads the config text in a checkpoint
        request.getfixturevalue("quick_runner")
    for directory in "data", ".venv/bin":
        Path(directory).mkdir(parents=True)
    for root in ROOTS:
        Path(root).symlink_to(world)
    Path("tools").symlink_to(CHECKOUT / "tools")
    Path(".venv/bin/activate").touch()
    for module in "ablate", "demo", "options", "score", "show", "test", "train":
        monkeypatch.setattr(f"occ4d.commands.{module}.resolve_config", load_small)
    monkeypatch.setattr(
        "occ4d.synthetic.write_world", lambda out, **options: write_world(out, **options | SIZE)
    )
    monkeypatch.setattr(EpochBasedTrainLoop, "run", run_one_step)
    ShortenedPageRunner().run_page(page)
