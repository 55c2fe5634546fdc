"""`occ4d import`: turn LiDAR logs into scenes of a recording."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from textwrap import indent
from typing import Any

import numpy as np

from occ4d.datasets.lidar.calibration import OPTIONS
from occ4d.datasets.lidar.importer import Plan, build_plan, write_scene
from occ4d.datasets.lidar.log import Log, ReaderOptions
from occ4d.datasets.lidar.sources import find_logs
from occ4d.datasets.readers.occ3d_classes import FRAME_PERIOD
from occ4d.datasets.recordings.reader import find_drives
from occ4d.errors import Occ4dError
from occ4d.evaluation.protocols import PROTOCOLS
from occ4d.fileio.text_tables import format_table


def run_command(args: Namespace) -> None:
    options = ReaderOptions(**{f.name: vars(args)[f.name] for f in fields(ReaderOptions)})
    mounting = {key: vars(args)[key] for key in OPTIONS if vars(args)[key] is not None}
    root = args.out.expanduser()
    for name, read_log in _select_logs(find_logs(args.source.expanduser(), options), args).items():
        log = replace(read_log(), name=name, drops_nan=args.drop_nan)
        log = replace(log, world_from_sensor=None) if args.odometry else log
        plan = build_plan(log, root, mounting, args.rate, args.voxel_size)
        if (directory := find_drives(root).get(name)) is None:
            print(_describe_plan(plan, mounting), flush=True)
            write_scene(plan, root, name, args.split)
        elif directory.parent.name == args.split and plan.is_imported(directory):
            print(f"{directory} is already imported.")
        else:
            raise Occ4dError(
                f"{directory} exists, from another log, other options or in another split. Remove "
                "it, or give this scene another --name."
            )
    print(f"The recording is in {args.out}. Pass it as --data-root.")
    if (rate := plan.description.frame_rate) > 1 / FRAME_PERIOD:
        future = PROTOCOLS["strict"].future
        print(
            f"At {rate:g} Hz, the shipped configs forecast {future / rate:.2g} s ahead. For "
            f"{future * FRAME_PERIOD:g} s, use --rate {1 / FRAME_PERIOD:g} and another --out."
        )


def _select_logs(
    logs: list[tuple[str, Callable[[], Log]]], args: Namespace
) -> dict[str, Callable[[], Log]]:
    """Apply `--scenes` and `--name`."""
    counts = Counter(name for name, _ in logs)
    if unknown := set(args.scenes or ()) - counts.keys():
        raise Occ4dError(
            f"{args.source} has no scene {min(unknown)!r}. Name one of its scenes, such as "
            f"{', '.join(list(counts)[:3])}."
        )
    selected = {name: read for name, read in logs if name in (args.scenes or counts)}
    if duplicates := [name for name in selected if counts[name] > 1]:
        raise Occ4dError(
            f"{args.source} has several logs named {duplicates[0]}. Import each with a --name."
        )
    if len(selected) > 1 and (args.name or args.poses):
        raise Occ4dError(
            f"{args.source} has {len(selected)} logs, but --name and --poses are for one. Choose "
            "it with --scenes."
        )
    return {args.name or name: read for name, read in selected.items()}


def _describe_plan(plan: Plan, overrides: dict[str, Any]) -> str:
    """Format what was read and inferred. The mounting's rows are the options that would set it."""
    log, rate = plan.log, plan.description.frame_rate
    rows = []
    for key, option in OPTIONS.items():
        value = getattr(plan.mounting, key)
        text = value if isinstance(value, str) else ",".join(f"{n:g}" for n in np.ravel(value))
        origins = dict(
            given=overrides.get(key),
            calibrated=log.calibration.get(key),
            assumed="z" if key == "up" else None,
        )
        rows.append([option, text, next((k for k, v in origins.items() if v == value), "inferred")])
    heading = f"{log.name}: {len(plan.frames)} frames at {rate:g} Hz, from {len(log.times)} scans"
    assert log.world_from_sensor is not None
    if skipped_count := np.isnan(log.world_from_sensor).any((1, 2)).sum():
        heading += f", of which {skipped_count} precede the first pose or follow the last"
    classes = log.label_source or "estimated by geometry"
    details = f"poses: {log.pose_source}\nclasses: {classes}\n{format_table(rows, 3)}"
    return f"{heading}\n{indent(details, '  ')}"
