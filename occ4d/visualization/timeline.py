"""A clip as a Rerun recording, for interactive 3D with a timeline."""

from pathlib import Path
from uuid import uuid4

import numpy as np

from occ4d.errors import Occ4dError
from occ4d.fileio.outputs import SIGNATURE
from occ4d.visualization import ego
from occ4d.visualization.clips import Clip
from occ4d.visualization.sheets import replace_image

TRAJECTORY_RADIUS = 0.15  # metres


def save_recording(clip: Clip, path: Path) -> None:
    """Write an `.rrd` file with a 3D view for each of forecast and truth. No viewer starts."""
    try:
        import rerun as rr
        import rerun.blueprint as rrb
    except ImportError as error:
        raise Occ4dError(
            f"An .rrd file needs the extra `rerun` ({error}): pip install rerun-sdk"
        ) from None
    past, grid = clip.rows.get("past", ()), clip.grid
    rows = {name: [*past, *future] for name, future in clip.rows.items() if name != "past"}
    rows = rows or dict(labels=list(past))
    views = rrb.Horizontal(*(rrb.Spatial3DView(origin=name, name=name) for name in rows))
    palette, free = np.array(clip.palette, np.uint8), len(clip.palette) - 1
    # An entity for each class, so that the viewer can hide it.
    groups = {name: [label] for label, name in enumerate(clip.classes)}
    groups = groups or dict(instances=list(range(free)))
    car = rr.Boxes3D(mins=[ego.GRID.origin], sizes=[ego.GRID.extent], colors=[(255, 255, 255)])
    with replace_image(path) as temporary_path:
        recording = rr.RecordingStream("occ4d", recording_id=f"{SIGNATURE} {uuid4()}")
        recording.save(temporary_path, default_blueprint=rrb.Blueprint(views))
        for name, frames in rows.items():
            recording.log(name, rr.ViewCoordinates.FLU, static=True)
            recording.log(f"{name}/ego", car, static=True)
            for frame in frames:
                recording.set_time("time", duration=float(frame.time))
                voxels = np.flatnonzero(frame.labels != free)
                labels = frame.labels.ravel()[voxels]
                for group, members in groups.items():
                    in_group = np.isin(labels, members)
                    cubes = rr.Boxes3D(
                        centers=grid.compute_voxel_centres(voxels[in_group]),
                        sizes=np.full((in_group.sum(), 3), grid.voxel_size),
                        colors=palette[labels[in_group]],
                        fill_mode="solid",
                    )
                    recording.log([name, "voxels", group], cubes)
                paths = rr.LineStrips3D(
                    [trajectory.points for trajectory in frame.trajectories],
                    colors=[trajectory.colour for trajectory in frame.trajectories],
                    radii=TRAJECTORY_RADIUS,
                )
                recording.log(f"{name}/paths", paths)
        recording.disconnect()  # which flushes and closes the file
