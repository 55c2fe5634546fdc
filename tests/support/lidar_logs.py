"""A street of boxes, a LiDAR that drives along it, and its log as files or as a ROS bag."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from occ4d.datasets.lidar.log import Scan

HEIGHT, SPEED, CAR_SPEED = 1.73, 5.3, 8.0  # metres, and metres per second
# The lowest and highest corner of each box at time 0, and its SemanticKITTI id.
ROAD, CAR, BUILDING = 40, 10, 50
STREET = [
    ((-99, -99, -1), (99, 99, 0), ROAD),
    ((-30, 7.1, 0), (60, 8, 5), BUILDING),
    ((31.1, -9, 0), (32, 7, 5), BUILDING),
    *(((x, -6.3, 0), (x + 0.9, -5.5, 4), BUILDING) for x in (-9.1, -2.3, 5.7, 12.1, 21.3)),
    ((2.1, 2.5, 0), (6.3, 4.3, 1.5), CAR),
]
ROOF = (-1.1, -0.7, 1.2), (0.9, 0.7, 1.4)  # in the ego frame


def build_pose(translation=(0, 0, 0), **degrees):
    pose = np.eye(4)
    pose[:3, 3] = translation
    for axis, angle in degrees.items():
        pose[:3, :3] @= Rotation.from_euler(axis, angle, degrees=True).as_matrix()
    return pose


def simulate_scans(count=5, rate=2, speed=SPEED, azimuths=120, **degrees):
    """Return scans with SemanticKITTI's ids, of a sensor that is turned by `degrees` on the ego."""
    azimuth, pitch = np.meshgrid(
        np.linspace(0.01, 2 * np.pi, azimuths, endpoint=False), np.radians(np.linspace(-29, 7, 18))
    )
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(pitch)], -1).reshape(-1, 3)
    ego_from_sensor, scans = build_pose((0, 0, HEIGHT), **degrees), []
    for time in np.arange(count) / rate:
        world_from_ego = build_pose((speed * time, 0, 0))
        corners = np.array([*(box[:2] for box in STREET), ROOF], float)
        corners[-2, :, 0] += CAR_SPEED * time
        corners[:-1] -= world_from_ego[:3, 3]
        lengths = (corners[:, :, None] - (0, 0, HEIGHT)) / rays
        near, far = lengths.min(1).max(-1), lengths.max(1).min(-1)
        near[(near > far) | (near < 0)] = np.inf
        is_hit = near.min(0) < 60
        points = (rays * near.min(0)[:, None])[is_hit] @ ego_from_sensor[:3, :3]
        ids = np.array([*(box[2] for box in STREET), 0])[near.argmin(0)[is_hit]]
        scans.append(Scan(time, world_from_ego @ ego_from_sensor, points.astype("f4"), ids))
    return scans


def write_sequence(directory, scans, has_labels=False):
    (directory := Path(directory)).joinpath("velodyne").mkdir(parents=True)
    (directory / "labels").mkdir()
    for frame, scan in enumerate(scans):
        np.pad(scan.points, [(0, 0), (0, 1)]).tofile(directory / f"velodyne/{frame:06d}.bin")
        if has_labels:
            (scan.labels + (7 << 16)).astype("u4").tofile(directory / f"labels/{frame:06d}.label")
    np.savetxt(directory / "poses.txt", [scan.world_from_sensor[:3].ravel() for scan in scans])
    np.savetxt(directory / "times.txt", [scan.time for scan in scans])
    return directory


def write_bag(path, scans, poses="tf", has_labels=False, topics=("/points",), pose_frames=None):
    """Write a ROS 1 bag if `path` ends in .bag, or else a ROS 2 one, on a clock in Unix time.

    The clouds have padding and a beam without a return. The poses, on `tf` or `odometry`, are those
    of a base that carries the sensor, and only of `pose_frames` if those are given.
    """
    from rosbags import rosbag1, rosbag2, typesys

    is_ros1 = Path(path).suffix == ".bag"
    store = typesys.get_typestore(typesys.Stores["ROS1_NOETIC" if is_ros1 else "LATEST"])
    if "tf2_msgs/msg/TFMessage" not in store.types:
        definition = "geometry_msgs/TransformStamped[] transforms"
        store.register(typesys.get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
    types = {name.rpartition("/")[2]: type_ for name, type_ in store.types.items()}
    types["Time"] = store.types["builtin_interfaces/msg/Time"]  # ROS 1 has another in std_msgs
    base_from_sensor, messages = build_pose((0.9, 0.1, 1.5), z=30), []

    def build_header(time, frame_id):
        stamp = types["Time"](*divmod(1_700_000_000 * 10**9 + round(time * 1e9), 10**9))
        return types["Header"](*[0] * is_ros1, stamp, frame_id)

    def split_pose(pose, vector_type):
        quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
        return types[vector_type](*pose[:3, 3]), types["Quaternion"](*quaternion)

    def add_transform(topic, time, parent, child, pose):
        transform = types["Transform"](*split_pose(pose, "Vector3"))
        link = types["TransformStamped"](build_header(time, parent), child, transform)
        messages.append((topic, time, types["TFMessage"]([link])))

    add_transform("/tf_static", 0, "base_link", "/lidar", base_from_sensor)
    for frame, scan in enumerate(scans):
        rows = np.full((len(scan.points) + 1, 6), np.nan, "f4")
        rows[:-1, :3], offsets = scan.points, dict(x=0, y=4, z=8)
        if has_labels:
            rows.view("u4")[:-1, 4], offsets["label"] = scan.labels, 16
        fields = [types["PointField"](n, o, 6 if o == 16 else 7, 1) for n, o in offsets.items()]
        layout = 1, len(rows), fields, False, 24, rows.nbytes, rows.view("u1").ravel(), False
        cloud = types["PointCloud2"](build_header(scan.time, "lidar"), *layout)
        messages += [(topic, scan.time, cloud) for topic in topics]
        if pose_frames is not None and frame not in pose_frames:
            continue
        world_from_base = scan.world_from_sensor @ np.linalg.inv(base_from_sensor)
        if poses == "tf":
            add_transform("/tf", scan.time, "odom", "base_link", world_from_base)
            add_transform("/tf", scan.time, "map", "odom", build_pose((frame % 2, 0, 0)))
        elif poses == "odometry":
            pose, zero = types["Pose"](*split_pose(world_from_base, "Point")), np.zeros(36)
            twist = types["Twist"](*[types["Vector3"](0, 0, 0)] * 2)
            parts = (
                types["PoseWithCovariance"](pose, zero),
                types["TwistWithCovariance"](twist, zero),
            )
            odometry = types["Odometry"](build_header(scan.time, "odom"), "base_link", *parts)
            messages.append(("/odom", scan.time, odometry))

    serialise, connections = store.serialize_ros1 if is_ros1 else store.serialize_cdr, {}
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9) as writer:
        for topic, time, message in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, message.__msgtype__, typestore=store
                )
            content = serialise(message, message.__msgtype__)
            writer.write(connections[topic], round((time + 9) * 1e9), content)
    return path


def cast_reference_rays(grid, origin, points):
    """Return (X, Y, Z) 1 where a point lies, 0 where a ray passes, and 255 elsewhere.

    It sorts each ray's crossings of the grid's planes, and takes the voxel between each pair.
    """
    states = np.full(grid.shape, 255, np.uint8)
    start, ends = ((np.asarray(p, float) - grid.origin) / grid.voxel_size for p in (origin, points))

    def mark(positions, state):
        cells = np.floor(positions).astype(int)
        states[*cells[((cells >= 0) & (cells < grid.shape)).all(1)].T] = state

    for end in ends:
        axes = np.flatnonzero(end != start)
        crossings = [(np.arange(grid.shape[a] + 1) - start[a]) / (end - start)[a] for a in axes]
        cuts = np.unique(np.concatenate([[0, 1], *crossings]).clip(0, 1))
        mark(start + (cuts[1:] + cuts[:-1])[:, None] / 2 * (end - start), 0)
    mark(ends, 1)
    return states


def get_states(labels, free=17):
    """Convert labels to the states of `cast_reference_rays`."""
    return np.where(labels == 255, 255, labels != free)
