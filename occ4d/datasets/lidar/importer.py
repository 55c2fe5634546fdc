"""Write one log as a scene of a recording."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from tqdm import tqdm
from xxhash import xxh3_64

from occ4d.datasets.lidar.calibration import infer_mounting
from occ4d.datasets.lidar.log import Log, Scan
from occ4d.datasets.lidar.mounting import Mounting
from occ4d.datasets.lidar.odometry import estimate_poses
from occ4d.datasets.lidar.voxeliser import MAX_AGE, Voxeliser
from occ4d.datasets.readers import occ3d_classes
from occ4d.datasets.recordings.description import (
    DESCRIPTION,
    IMPORT_RECORD,
    Description,
    is_recording_root,
    parse_description,
    read_description,
)
from occ4d.datasets.recordings.reader import RATE_TOLERANCE, find_drives
from occ4d.datasets.recordings.writer import RecordingWriter, SceneWriter
from occ4d.errors import Occ4dError
from occ4d.fileio.files import read_json, write_json
from occ4d.geometry.grid import Grid

JOURNAL = "journal.txt"  # in an unfinished scene: the hash of each finished frame's input
MAX_SCAN_PERIOD, MIN_SCAN_PERIOD = 10.0, 2e-3  # seconds; other times have another unit


@dataclass(frozen=True)
class Plan:
    """How a log is imported: which of its scans become `frames`, and into what recording."""

    log: Log
    frames: list[int]
    mounting: Mounting
    description: Description

    def get_record(self, scan_hash: str) -> dict[str, Any]:
        """Return the scene's `import.json`. Its `hash` tells whether a log is already imported."""
        log = self.log
        assert log.world_from_sensor is not None
        trajectory = log.times[self.frames], log.world_from_sensor[self.frames]
        digest = _hash_values(self.mounting, log.label_source, *trajectory, scan_hash)
        return dict(mounting=asdict(self.mounting), labels=log.label_source or None, hash=digest)

    def is_imported(self, scene_directory: Path) -> bool:
        path = scene_directory / IMPORT_RECORD
        if not path.exists():
            return False
        scan_hash = reduce(_extend_hash, self.log.iter_scans(self.frames), "")
        return read_json(path).get("hash") == self.get_record(scan_hash)["hash"]


def build_plan(
    log: Log,
    root: Path,
    mounting: Mapping[str, Any],
    rate: float | None = None,
    voxel_size: float | None = None,
) -> Plan:
    """Decide everything that precedes the first frame, without writing anything.

    Args:
        root: a recording, or a directory for a new one.
        mounting: the fields of `Mounting` that the user gave.
        rate: in Hz; by default the log's.
        voxel_size: in metres, to which Occ3D's grid is scaled; by default the recording's.
    """
    existing = read_description(root) if is_recording_root(root) else None
    scan_rate = _compute_scan_rate(log)
    frame_rate = _choose_frame_rate(log.name, scan_rate, rate, existing, root)
    if log.world_from_sensor is None:
        clouds = log.iter_clouds(range(len(log.times)))
        with tqdm(clouds, f"Odometry of {log.name}", len(log.times), unit="scan") as progress:
            poses = estimate_poses(progress, log.times, log.name)
        log = replace(log, pose_source="estimated by odometry")
    else:
        poses = log.world_from_sensor.copy()
    posed_frames = np.flatnonzero(np.isfinite(poses).all((1, 2)))
    if not len(posed_frames):
        raise Occ4dError(
            f"All scans of {log.name} precede its poses ({log.pose_source}). Give poses on the "
            "scans' clock with --poses, or estimate them with --odometry."
        )
    # Text files round their matrices, and a recording stores quaternions.
    poses[posed_frames, :3, :3] = Rotation.from_matrix(poses[posed_frames, :3, :3]).as_matrix()
    log = replace(log, world_from_sensor=poses)
    inferred = infer_mounting(log, posed_frames, {**log.calibration, **mounting})
    frames = _select_frames(log.times, posed_frames, scan_rate, frame_rate)
    description = _describe_recording(existing, root, frame_rate, voxel_size, inferred)
    return Plan(log, frames, inferred, description)


def write_scene(plan: Plan, root: Path, name: str, split: str) -> None:
    """Write the planned scene. After an interruption or an error, a second call continues it."""
    writer = RecordingWriter(root, **dict(plan.description))
    voxeliser, scan_hash = Voxeliser(plan.description.grid, plan.mounting), ""
    with (
        writer.scene(name, split, resumable=True) as scene,
        tqdm(plan.log.iter_scans(plan.frames), name, len(plan.frames), unit="scan") as scans,
    ):
        for index, (scan, is_written) in zip(
            plan.frames, _iter_journalled(scans, scene, voxeliser), strict=True
        ):
            world_from_ego = plan.mounting.to_ego_poses(scan.world_from_sensor)
            fields: dict[str, Any] = {}
            if plan.log.get_boxes:
                fields.update(boxes=plan.log.get_boxes(index, np.linalg.inv(world_from_ego)))
            if not is_written:
                frame = voxeliser(scan)
                origin = plan.mounting.ego_from_sensor[:3, 3]
                fields.update(labels=frame.labels, points=frame.points, origin=origin)
            scene.add(world_from_ego, scan.time, **fields)
            scan_hash = _extend_hash(scan_hash, scan)
        write_json(scene.directory / IMPORT_RECORD, plan.get_record(scan_hash))


def _iter_journalled(
    scans: Iterable[Scan], scene: SceneWriter, voxeliser: Voxeliser
) -> Iterator[tuple[Scan, bool]]:
    """Yield each scan, and whether an earlier run wrote its frame from the same input.

    Before the first scan that is not written, `voxeliser` gets the scans that its frame needs.
    """
    path, recent_scans = scene.directory / JOURNAL, deque[Scan]()
    path.touch()
    with path.open("r+b", buffering=0) as journal:
        for scan in scans:
            line = f"{_hash_values(voxeliser, *vars(scan).values())}\n".encode()
            start = journal.tell()
            if journal.read(len(line)) == line:
                recent_scans.append(scan)
                while scan.time - recent_scans[0].time > MAX_AGE:
                    recent_scans.popleft()
                yield scan, True
                continue
            journal.truncate(journal.seek(start))  # later frames depend on this one
            while recent_scans:
                voxeliser(recent_scans.popleft())
            yield scan, False
            journal.write(line)
    path.unlink()


def _extend_hash(previous_hash: str, scan: Scan) -> str:
    return _hash_values(previous_hash, scan.points, scan.labels)


def _hash_values(*values: Any) -> str:
    digest = xxh3_64()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()


def _compute_scan_rate(log: Log) -> float:
    if len(log.times) < 2:
        raise Occ4dError(f"{log.name} has one scan. Give a log of several.")
    if not MIN_SCAN_PERIOD <= (period := np.median(np.diff(log.times))) <= MAX_SCAN_PERIOD:
        raise Occ4dError(
            f"The scans of {log.name} are {period:.3g} s apart. Give times in seconds."
        )
    return float(1 / period)


def _round_rate(rate: float) -> float:
    """Return the nominal rate: KITTI's sensor turns at 9.6 Hz, which is known as 10 Hz."""
    return float(round(rate) if abs(round(rate) / rate - 1) < 0.05 else f"{rate:.2g}")


def _is_near(rate: float, frame_rate: float) -> bool:
    return abs(frame_rate / rate - 1) <= RATE_TOLERANCE


def _choose_frame_rate(
    name: str, scan_rate: float, requested: float | None, existing: Description | None, root: Path
) -> float:
    rate = requested or _round_rate(scan_rate)
    if not _is_near(actual_rate := scan_rate / max(round(scan_rate / rate), 1), rate):
        choices = ", ".join(f"{_round_rate(scan_rate / stride):g}" for stride in range(1, 6))
        raise Occ4dError(
            f"--rate is {rate:g}, but frames are every n-th scan of {name}. Use one of {choices}."
        )
    if existing and not _is_near(actual_rate, existing.frame_rate):
        is_slower = existing.frame_rate < scan_rate
        fix = f"Pass --rate {existing.frame_rate:g}, or choose" if is_slower else "Choose"
        raise Occ4dError(
            f"{root} has {existing.frame_rate:g} frames a second, but {name} would have {rate:g}. "
            f"{fix} another --out.{_describe_emptiness(root)}"
        )
    return existing.frame_rate if existing else rate


def _select_frames(
    times: NDArray, candidates: NDArray, scan_rate: float, frame_rate: float
) -> list[int]:
    """Return every n-th of the `candidates`, counted by time, since scans may have been lost."""
    if (stride := round(scan_rate / frame_rate)) <= 1:
        return candidates.tolist()
    frames = [int(candidates[0])]
    for index in candidates.tolist():
        if times[index] - times[frames[-1]] > (stride - 0.5) / scan_rate:
            frames.append(index)
    return frames


def _describe_recording(
    existing: Description | None,
    root: Path,
    frame_rate: float,
    voxel_size: float | None,
    mounting: Mounting,
) -> Description:
    """Every log gets Occ3D's classes, so that logs mix and weights trained on Occ3D apply."""
    if existing is None:
        grid = occ3d_classes.GRID
        scale = (voxel_size or grid.voxel_size) / grid.voxel_size
        origin: Any = [round(scale * low, 9) for low in grid.origin]
        fields = dict(
            grid=asdict(Grid(grid.shape, voxel_size or grid.voxel_size, origin)),
            classes=occ3d_classes.CLASSES,
            frame_rate=frame_rate,
            movable=occ3d_classes.MOVABLE,
            lidar=(0, 0, mounting.height),
        )
        return parse_description(fields, "The new recording")
    if tuple(existing.classes) != occ3d_classes.CLASSES or existing.cameras:
        raise Occ4dError(
            f"{root} has cameras, or classes other than Occ3D's. Choose another --out."
        )
    if voxel_size not in (None, existing.grid.voxel_size):
        raise Occ4dError(
            f"{root} has voxels of {existing.grid.voxel_size:g} m. Leave --voxel-size out, or "
            f"choose another --out.{_describe_emptiness(root)}"
        )
    return existing


def _describe_emptiness(root: Path) -> str:
    return (
        "" if find_drives(root) else f" It has no finished scene: to restart, remove {DESCRIPTION}."
    )
