"""A data root of empty files with the index of a large download, from a repeated demo world."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from occ4d.datasets.readers.nuscenes import DEMO_RELEASE

REPEATED = ("scene", "sample", "sample_data", "ego_pose", "instance", "sample_annotation")
# Occ3D's own annotations.json describes six cameras for each frame, which is most of its size.
CAMERA = dict(
    img_path="x" * 90,
    intrinsics=[[1266.417203046554] * 3] * 3,
    extrinsic=dict(translation=[1.70079118954] * 3, rotation=[0.4998015430569128] * 4),
    ego_pose=dict(translation=[411.4199861830012] * 3, rotation=[0.5720063498929273] * 4),
)


def write_large_root(world: Path, root: Path, frames: int) -> None:
    """Write a root with at least `frames` keyframes, with their boxes and no sweeps."""
    shutil.copytree(world / DEMO_RELEASE, root / DEMO_RELEASE)
    texts = {name: (world / DEMO_RELEASE / f"{name}.json").read_text() for name in REPEATED}
    tokens = {row["token"] for text in texts.values() for row in json.loads(text)}
    copies = range(-(-frames // len(json.loads(texts["sample"]))))

    def repeat_text(text: str) -> list[Any]:
        """Return `text` once for each copy, with unique tokens and scene names."""
        marked = re.sub("[0-9a-f]{32}", lambda m: f"@{m[0][4:]}" if m[0] in tokens else m[0], text)
        marked = re.sub("demo-(train|val)", r"@-\1", marked)
        return [marked.replace("@", f"{copy:04x}") for copy in copies]

    for name, text in texts.items():
        rows = ",".join(copy.strip()[1:-1] for copy in repeat_text(text))
        (root / DEMO_RELEASE / f"{name}.json").write_text(f"[{rows}]")
    index = json.loads((world / "annotations.json").read_text())
    scenes = {
        k: v
        for copy in repeat_text(json.dumps(index["scene_infos"]))
        for k, v in json.loads(copy).items()
    }
    records = [record for scene in scenes.values() for record in scene.values()]
    for record in records:
        record["camera_sensor"] = dict.fromkeys("abcdef", CAMERA)
    (root / "annotations.json").write_text(json.dumps(index | dict(scene_infos=scenes)))

    sample_data = json.loads((root / DEMO_RELEASE / "sample_data.json").read_text())
    for file in [*(entry["filename"] for entry in sample_data), *(r["gt_path"] for r in records)]:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
