"""Checking a data root, with the readers' own checks."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import DefaultScope
from tqdm import tqdm

import occ4d.plugin  # noqa: F401
from occ4d.commands.options import resolve_command_config
from occ4d.configuration.accessors import iter_dataset_configs
from occ4d.datasets.checks.issues import ValidationIssue, collect_issues
from occ4d.datasets.checks.maps import check_maps
from occ4d.datasets.labels import observed
from occ4d.datasets.readers import nuscenes_tables, occ3d, waymo
from occ4d.datasets.readers.label_directory import find_label_directory
from occ4d.datasets.readers.nuscenes_index import LIDAR
from occ4d.datasets.readers.nuscenes_tables import BOX_TABLES, POSE_TABLES
from occ4d.datasets.recordings.description import is_recording_root, read_description
from occ4d.datasets.transforms.maps import LoadMap
from occ4d.datasets.window_dataset import DEFAULT_ROOT, FrameFiles, WindowDataset
from occ4d.errors import Occ4dError
from occ4d.fileio.files import write_json
from occ4d.fileio.outputs import CHECK_REPORT, check_output_file
from occ4d.registry import DATASETS

EXAMPLE_COUNT = 3  # of each kind of issue, in the summary
_STC_DIRECTORY = "stc-results"
_IMAGES = dict(type="LoadImages", size=(32, 32))  # a data set needs images only with this step


@dataclass
class Findings:
    """The result of checking a data root.

    Attributes:
        checked: a line for each data set that was read.
        files: how many were opened and decoded.
        errors: issues that would stop a run.
        warnings: issues that only reduce the number of windows.
    """

    checked: list[str] = field(default_factory=list)
    files: int = 0
    errors: list[ValidationIssue] = field(default_factory=list)
    warnings: list[ValidationIssue] = field(default_factory=list)

    def format_summary(self) -> str:
        """Issues that differ only in their subject and their numbers form one entry."""
        lines = [
            *self.checked,
            *_format_issues("warning", self.warnings),
            *_format_issues("error", self.errors),
        ]
        counts = dict(file=self.files, error=len(self.errors), warning=len(self.warnings))
        total = ", ".join(f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items())
        return "\n".join([*lines, total])


def run_command(args: Namespace) -> None:
    if args.out:
        check_output_file(args.out, CHECK_REPORT)
    if args.config:
        datasets = list_config_datasets(resolve_command_config(args), args.split)
    elif args.cfg_options:
        raise Occ4dError("--cfg-options changes a config. Name one, as in `occ4d check gast`.")
    else:
        root = Path(args.data_root or DEFAULT_ROOT).expanduser()
        datasets = list_root_datasets(root, args.release, args.split)
    findings = check_datasets(datasets)
    print(findings.format_summary())
    if args.out:
        write_json(args.out, asdict(findings))
    if findings.errors:
        listed = f"{args.out} lists" if args.out else "--out FILE would list"
        raise Occ4dError(f"The data has errors. Fix those above; {listed} every one.")


def list_config_datasets(config: Config, split: str | None = None) -> list[dict[str, Any]]:
    """The arguments of the data sets that a config trains, validates and tests on."""
    return [
        dataset.to_dict() | (dict(split=split) if split else {})
        for dataset in iter_dataset_configs(config)
    ]


def list_root_datasets(
    root: Path, release: str | None = None, split: str | None = None
) -> list[dict[str, Any]]:
    """Return the arguments of data sets that together read every file of `root`."""
    occ3d.check_root(root)
    datasets = _list_recording_datasets(root) if is_recording_root(root) else []
    if (root / occ3d.ANNOTATIONS).exists() or (not datasets and _has_label_directory(root)):
        datasets.append(dict(type="Occ3DDataset", test_mode=True))
        if scenes := _find_predicted_scenes(root, release, split):
            history = dict(history_root=_STC_DIRECTORY, scenes=scenes, check_poses=False)
            datasets.append(dict(type="Occ3DDataset", **history))
    if any(
        next(root.glob(f"{files.directory}/*/*_04.npz"), None) for files in waymo.SPLITS.values()
    ):
        datasets.append(dict(type="Occ3DWaymoDataset"))
    if (root / "samples").is_dir() or (nuscenes_tables.list_releases(root) and not datasets):
        directories = dict(
            lidar=root / "samples" / LIDAR, occupancy=observed.find_occupancy_directory(root)
        )
        sources = [source for source, directory in directories.items() if directory.is_dir()] or [
            "boxes"
        ]
        cameras = _list_cameras(root, release, split) if any(root.glob("samples/CAM_*")) else []
        views = dict(type="NuScenesCameraDataset", cameras=cameras, pipeline=[_IMAGES])
        datasets += [dict(views, labels=dict(source=source)) for source in sources]
    if not datasets:
        raise Occ4dError(
            f"{root} holds no data set that occ4d reads. Point --data-root at the directory that "
            "holds gts/, samples/ or recording.json."
        )
    return [dict(dataset, data_root=root, release=release, split=split) for dataset in datasets]


def _has_label_directory(root: Path) -> bool:
    try:
        return find_label_directory(root).is_dir()
    except Occ4dError:  # it has several, which the data set reports
        return True


def _find_predicted_scenes(root: Path, release: str | None, split: str | None) -> list[str]:
    """The split's scenes that have camera predictions. The published files cover val alone."""
    if (directory := root / _STC_DIRECTORY).is_dir():
        with suppress(Occ4dError), collect_issues():  # the data set of the labels reports these
            scenes = occ3d.read_split(root, split, release).scenes
            return [scene.name for scene in scenes if (directory / scene.name).is_dir()]
    return []


def _list_recording_datasets(root: Path) -> list[dict[str, Any]]:
    """Use the shortest windows, since a recording does not specify their length."""
    views = [dict(type="RecordingCameraDataset", pipeline=[_IMAGES])]
    datasets: list[dict[str, Any]] = views if read_description(root).cameras else []
    if not datasets or any(root.glob("*/*/labels")):
        datasets.append(dict(type="RecordingDataset", test_mode=True))
    return [dict(dataset, history=1, future=1) for dataset in datasets]


def _list_cameras(root: Path, release: str | None, split: str | None) -> list[str]:
    """The cameras that the tables name. If they can't be read, the data set reports it."""
    with suppress(Occ4dError), occ3d.translate_format_errors(root):
        tables = root / nuscenes_tables.choose_release(root, release, split)
        rows = nuscenes_tables.read_rows(tables, "sensor", lambda row: row["modality"] == "camera")
        return [row["channel"] for row in rows.values()]
    return []


def check_datasets(configs: Sequence[Mapping[str, Any]]) -> Findings:
    """Index each data set, and decode every file that it would read."""
    findings, visited = Findings(), set()
    for config in configs:
        with collect_issues() as issues, DefaultScope.overwrite_default_scope("occ4d"):
            try:
                dataset = DATASETS.build(dict(config, lazy_init=True))
                dataset.load_data_list()
                files = [group for scene in dataset.scenes for group in dataset.get_files(scene)]
            except Occ4dError as error:  # an index that can't be read lists nothing to check
                root = Path(config.get("data_root", DEFAULT_ROOT)).expanduser()
                findings.errors += [
                    *issues,
                    *_check_tables(root, str(error)),
                    ValidationIssue(str(root), str(error)),
                ]
                continue
        reads_maps = any(isinstance(step, LoadMap) for step in dataset.pipeline.transforms)
        map_errors, map_warnings = check_maps(dataset.root, dataset.scenes, reads_maps)
        findings.errors += [*issues, *map_errors]
        findings.warnings += [*_collect_warnings(dataset), *map_warnings]
        frames = sum(len(scene.tokens) for scene in dataset.scenes)
        findings.checked.append(
            f"{dataset.NAME}, split {dataset.split.name}: {len(dataset.scenes)} scenes, "
            f"{frames:,} frames"
        )
        visited |= {issue.subject for issue in issues}
        _decode_files(files, visited, findings)
    findings.checked = list(dict.fromkeys(findings.checked))
    findings.errors, findings.warnings = (
        _deduplicate_issues(findings.errors),
        _deduplicate_issues(findings.warnings),
    )
    return findings


def _decode_files(groups: Sequence[FrameFiles], visited: set, findings: Findings) -> None:
    """Read each file that isn't missing or `visited`. Unpacking and decoding release the GIL."""

    def read_files(files: FrameFiles, paths: Sequence[str]) -> list[ValidationIssue]:
        issues = []
        for path in paths:
            try:
                files.read(path)
            except Occ4dError as error:
                issues.append(ValidationIssue(path, str(error)))
        return issues

    pending_paths = [
        [p for p in group.paths if p and visited.isdisjoint([p, (p, group.hint)])]
        for group in groups
    ]
    visited |= {(path, group.hint) for group in groups for path in group.paths}
    bar = tqdm(total=sum(map(len, pending_paths)), unit="file", leave=False, disable=None)
    with ThreadPoolExecutor() as pool, bar:
        for paths, issues in zip(
            pending_paths, pool.map(read_files, groups, pending_paths), strict=True
        ):
            findings.errors += issues
            bar.update(len(paths))
    findings.files += len({path for paths in pending_paths for path in paths})


def _check_tables(root: Path, error: str) -> Iterator[ValidationIssue]:
    """If the error is about a release, each table of it that doesn't parse."""
    for release in nuscenes_tables.list_releases(root):
        tables = root / release
        for name in (POSE_TABLES + BOX_TABLES) * (str(tables) in error):
            try:
                with occ3d.translate_format_errors(path := tables / f"{name}.json"):
                    nuscenes_tables.read_rows(tables, name, keep=lambda _: False)
            except Occ4dError as table_error:
                yield ValidationIssue(str(path), str(table_error))


def _collect_warnings(dataset: WindowDataset) -> Iterator[ValidationIssue]:
    split, period = dataset.split, dataset.metainfo["frame_period"]
    if absent := split.scenes_listed - len(split.scenes):
        yield ValidationIssue(
            split.name,
            f"{dataset.root} lacks {absent} of the {split.scenes_listed} scenes of split "
            f"{split.name}, so scores count as partial. Download the rest to compare them.",
        )
    for scene in dataset.scenes:
        for frame in np.flatnonzero(scene.count_contiguous_frames(period)[:-1, 1] == 0):
            subject = f"frame {scene.tokens[frame]} of {scene.name}"
            yield ValidationIssue(
                subject,
                f"A gap of {scene.times[frame + 1] - scene.times[frame]:.3g} s follows {subject}. "
                "No window crosses it; restore the missing frames to use those windows.",
            )


def _deduplicate_issues(issues: Iterable[ValidationIssue]) -> list[ValidationIssue]:
    first: dict[str, ValidationIssue] = {}
    return [issue for issue in issues if first.setdefault(issue.message, issue) is issue]


def _format_issues(level: str, issues: Iterable[ValidationIssue]) -> Iterator[str]:
    groups = defaultdict(list)
    for issue in issues:
        groups[re.sub(r"\(.*\)|[-\d.]+", "", issue.message.replace(issue.subject, ""))].append(
            issue
        )
    for first, *others in groups.values():
        yield f"{level}: {first.message}"
        yield from (f"  likewise {issue.subject}" for issue in others[: EXAMPLE_COUNT - 1])
        if len(others) >= EXAMPLE_COUNT:
            yield f"  and {len(others) - EXAMPLE_COUNT + 1:,} more"
