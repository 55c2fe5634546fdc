"""The LiDAR import's speed, its scaling with a log's length, and the accuracy of its estimates.

python benchmarks/lidar.py speed SEQUENCE      # beside each OctoMap binding that is installed
python benchmarks/lidar.py scaling SEQUENCE
python benchmarks/lidar.py estimates LOG...    # classes and odometry, against the logs' own
python benchmarks/lidar.py queries LOG...      # how often the path that was driven is blocked
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from occ4d import Inferencer
from occ4d.commands import meters
from occ4d.datasets.lidar import voxeliser
from occ4d.datasets.lidar.importer import Plan, build_plan
from occ4d.datasets.lidar.log import ReaderOptions, Scan
from occ4d.datasets.lidar.odometry import estimate_poses
from occ4d.datasets.lidar.sources import find_logs
from occ4d.datasets.lidar.voxeliser import FREE, Voxeliser
from occ4d.datasets.readers.occ3d_classes import GRID
from occ4d.evaluation.semantic.depth import count_depth_errors
from occ4d.structures import UNKNOWN_LABEL

REPEATS = 30


def read_log(source: Path, no_labels: bool = True) -> tuple[Plan, list[Scan]]:
    ((_, read), *_) = find_logs(source, ReaderOptions(no_labels=no_labels))
    with tempfile.TemporaryDirectory() as root:
        plan = build_plan(read(), Path(root), {})
    return plan, list(plan.log.iter_scans(plan.frames))


def iter_drive(scans: list[Scan]) -> Iterator[Scan]:
    """Yield an infinite 10 Hz drive, forwards and backwards through `scans`."""
    for index, scan in enumerate(itertools.cycle(scans + scans[-2:0:-1])):
        yield replace(scan, time=index / 10)


def insert_into_octomap(module: Any, points: NDArray, origin: NDArray, discretize: bool) -> Any:
    """Cast rays within the grid's box, at its resolution, without updating inner nodes."""
    shift = np.add(GRID.origin, np.divide(GRID.extent, 2))  # aligns OctoMap's cells with the grid's
    tree, half_extent = module.OcTree(GRID.voxel_size), np.divide(GRID.extent, 2) - 1e-3
    tree.setBBXMin(-half_extent)
    tree.setBBXMax(half_extent)
    tree.useBBXLimit(True)
    tree.insertPointCloud(points - shift, origin - shift, -1.0, True, discretize)
    return tree


def measure_speed(sources: list[Path]) -> None:
    plan, scans = read_log(sources[0])
    mounting, steady = plan.mounting, Voxeliser(GRID, plan.mounting)
    streams = {n: Inferencer(n).stream(mounting) for n in ("tracked-warp", "rigid-warp")}
    drives = {name: iter_drive(scans) for name in ["voxeliser", *streams]}

    def forecast(name: str) -> None:
        scan = next(drives[name])
        streams[name](time=scan.time, pose=scan.world_from_sensor, points=scan.points)

    jobs: dict[str, meters.Job] = {
        "one scan alone": lambda: Voxeliser(GRID, mounting)(scans[0]),
        "a scan with four earlier ones": lambda: steady(next(drives["voxeliser"])),
        **{f"from a scan to a {name} forecast": partial(forecast, name) for name in streams},
    }
    for _, job in itertools.product(range(25), jobs.values()):  # fills the histories
        job()
    frame, origin = Voxeliser(GRID, mounting)(scans[0]), mounting.ego_from_sensor[:3, 3]
    points = frame.points.astype(float)
    for name, discretize in itertools.product(
        filter(find_spec, ["octomap", "pyoctomap"]), (False, True)
    ):
        title = f"{name}, {'one ray for each end voxel' if discretize else 'every ray'}"
        jobs[title] = partial(insert_into_octomap, import_module(name), points, origin, discretize)
        if name == "octomap":
            centres = np.indices(GRID.shape).reshape(3, -1).T + 0.5 - np.divide(GRID.shape, 2)
            states = jobs[title]().getLabels(centres * GRID.voxel_size)
            labels = frame.labels.ravel()
            agreement = (states == np.where(labels == UNKNOWN_LABEL, -1, labels != FREE)).mean()
            print(f"{title}: the same state in {agreement:.2%} of the voxels")
    print(f"{len(scans[0].points):,} points a scan")
    times = meters.measure_median_ms(jobs, REPEATS)
    for name, ms in times.items():
        print(f"{name:<42}{ms:8.1f} ms{ms / times['one scan alone']:7.2f} of the first")


def measure_scaling(sources: list[Path]) -> None:
    """Time `occ4d import` in a new process, on a sequence's scans repeated as `iter_drive` does."""
    plan, scans = read_log(sources[0])
    paths = dict(
        zip(map(id, (s.points for s in scans)), sorted(sources[0].glob("velodyne/*")), strict=True)
    )
    for count in 10, 100, 1000:
        with tempfile.TemporaryDirectory() as directory:
            (log := Path(directory, "log")).joinpath("velodyne").mkdir(parents=True)
            drive = list(itertools.islice(iter_drive(scans), count))
            for index, scan in enumerate(drive):
                (log / f"velodyne/{index:06d}.bin").symlink_to(paths[id(scan.points)].resolve())
            np.savetxt(log / "poses.txt", [scan.world_from_sensor[:3].ravel() for scan in drive])
            options = (
                f"--forward={plan.mounting.forward}",
                "--scan-rate=10",
                f"--out={directory}/out",
            )
            start = time.perf_counter()
            command = [sys.executable, "-m", "occ4d", "import", str(log), *options]
            # Polled, because a child's `ru_maxrss` starts at its parent's.
            with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
                peak_bytes = 0
                while process.poll() is None:
                    time.sleep(0.02)
                    peak_bytes = max(peak_bytes, process.memory_info().rss)
            assert process.returncode == 0
            print(f"{count} scans: {time.perf_counter() - start:.1f} s, {peak_bytes >> 20} MiB")


def measure_true_depth(plan: Plan, scans: list[Scan]) -> float:
    """Return the mean `depth_L1` of each frame's own grid, over all rays."""
    origin, errors = plan.mounting.ego_from_sensor[:3, 3], []
    for frame in map(Voxeliser(GRID, plan.mounting), scans):
        rays = np.c_[np.tile([0, *origin], (len(frame.points), 1)), frame.points]
        errors.append(count_depth_errors(np.minimum(frame.labels, FREE)[None], rays, GRID, FREE))
    sums = np.sum(errors, axis=(0, 1))
    return sums[0] / sums[-1]


def measure_estimates(sources: list[Path]) -> None:
    groups = np.full(256, -1)
    groups[:FREE] = np.select([voxeliser.IS_GROUND, voxeliser.IS_MOVABLE], [0, 1], 2)[:FREE]
    for source in sources:
        plan, scans = read_log(source, no_labels=False)
        log, counts = plan.log, np.zeros((3, 3))
        for scan in scans if log.label_source else ():
            true_groups, estimated_groups = (
                groups[Voxeliser(GRID, plan.mounting)(variant).labels]
                for variant in (scan, replace(scan, labels=None))
            )
            np.add.at(
                counts, (true_groups[true_groups >= 0], estimated_groups[true_groups >= 0]), 1
            )
        if log.label_source:
            hits = counts.diagonal()
            print(f"{log.name}: ground, objects and structures, against its {log.label_source}")
            print(f"  precision {(hits / counts.sum(0)).round(2)}")
            print(f"  recall {(hits / counts.sum(1)).round(2)}")
        print(f"{log.name}: depth error of the true grids {measure_true_depth(plan, scans):.2f} m")
        start = time.perf_counter()
        estimated = estimate_poses(log.iter_clouds(plan.frames), log.times, log.name)
        ms = 1000 * (time.perf_counter() - start) / len(scans)
        poses = np.array([scan.world_from_sensor for scan in scans])
        steps, estimated_steps = (
            (np.linalg.inv(p[:-1]) @ p[1:])[:, :2, 3] for p in (poses, estimated)
        )
        errors = np.linalg.norm(steps - estimated_steps, axis=1)
        print(
            f"{log.name}: odometry in {ms:.0f} ms a scan; horizontal steps of "
            f"{np.linalg.norm(steps, axis=1).mean():.2f} m differ by {errors.mean():.3f} m on "
            f"average, and {errors.max():.3f} m at most"
        )


def measure_queries(sources: list[Path]) -> None:
    for source in sources:
        plan, scans = read_log(source)
        stream, times = Inferencer("tracked-warp").stream(plan.mounting), []
        poses = plan.mounting.to_ego_poses(np.array([scan.world_from_sensor for scan in scans]))
        for index, scan in enumerate(scans[:-6]):
            forecast = stream(
                time=scan.time, pose=scan.world_from_sensor, points=scan.points, frame="present"
            )
            path = np.linalg.inv(poses[index]) @ poses[index + 1 : index + 7]
            rows = np.c_[path[:, :2, 3], np.arctan2(path[:, 1, 0], path[:, 0, 0])]
            result = forecast.assess_paths([rows], unknown="free")
            times.append([result.first_collision_time[0], result.first_unknown_time[0]])
        collisions, unknown = np.isfinite(times[3:]).sum(0)
        print(
            f"{plan.log.name}: of {len(times) - 3} paths of 3 s, {collisions} collide and "
            f"{unknown} enter unknown space"
        )


def main() -> None:
    jobs = dict(
        speed=measure_speed,
        scaling=measure_scaling,
        estimates=measure_estimates,
        queries=measure_queries,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("sources", nargs="+", type=Path)
    args = parser.parse_args()
    jobs[args.job](args.sources)


if __name__ == "__main__":
    main()
