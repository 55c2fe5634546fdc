"""The reader of ROS 1 and ROS 2 bags: `PointCloud2` scans, with poses from tf or odometry."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.lidar.log import Cloud, Log, ReaderOptions, check_times, get_log_name
from occ4d.datasets.lidar.semantic_kitti import convert_labels
from occ4d.datasets.lidar.trajectories import read_timed_poses, sample_poses
from occ4d.datasets.lidar.transform_tree import TransformTree
from occ4d.errors import Occ4dError

CLOUD = "sensor_msgs/msg/PointCloud2"
TRANSFORMS = "tf2_msgs/msg/TFMessage", "tf/msg/tfMessage"
POSES = "nav_msgs/msg/Odometry", "geometry_msgs/msg/PoseStamped"
SUFFIXES = ".bag", ".mcap", ".db3"
_FIELD_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))


def is_bag(path: Path) -> bool:
    return (path.is_file() and path.suffix in SUFFIXES) or (path / "metadata.yaml").is_file()


def get_name(path: Path) -> str:
    return path.stem if path.is_file() else get_log_name(path)


def read_bag(path: Path, options: ReaderOptions) -> Log:
    with _open_bag(path) as bag:
        topic = _choose_topic(bag, path, (CLOUD,), options.topic, "--topic")
        if topic is None:
            raise Occ4dError(f"{path} has no PointCloud2 messages. Record the LiDAR's points.")
        stamps, arrivals = [], []
        for arrival, message in _iter_messages(bag, topic):
            stamps.append(_get_time(message))
            arrivals.append(arrival)
        times, frame_id = np.array(stamps), message.header.frame_id
        check_times(times, f"{topic} of {path}")
        has_labels = not options.no_labels and any(f.name == "label" for f in message.fields)
        poses, pose_source = _read_poses(bag, path, frame_id, times, options)

    def read_clouds(indices: Sequence[int]) -> Iterator[Cloud]:
        with _open_bag(path) as bag:
            start = arrivals[indices[0]]
            messages = enumerate(_iter_messages(bag, topic, start), arrivals.index(start))
            for index in indices:
                message = next(message for n, (_, message) in messages if n == index)
                yield _parse_cloud(message, f"{topic} of {path}", index, has_labels)

    label_source = "the field `label`, as SemanticKITTI's ids" * has_labels
    return Log(get_name(path), times, poses, read_clouds, pose_source, label_source)


def _open_bag(path: Path) -> AbstractContextManager[Any]:
    from rosbags import highlevel, typesys  # only bags need it

    # Bags from before ROS 2 Iron contain no message definitions.
    typestore = typesys.get_typestore(typesys.Stores.LATEST)
    with _translate_errors(path):
        bag = highlevel.AnyReader([path], default_typestore=typestore)
        bag.open()
    return closing(bag)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """A damaged bag raises the errors of SQLite, of a decompressor, or of any parsing step."""
    try:
        yield
    except Exception as error:
        raise Occ4dError(
            f"Can't read {path} ({str(error).rstrip('.'):.150}). Copy it again, or repair it with "
            "`rosbag reindex` or `ros2 bag reindex`."
        ) from None


def _choose_topic(
    bag: Any, path: Path, types: Sequence[str], requested: str | None, option: str
) -> str | None:
    """Return the `requested` topic, or else the only one of `types`, or None without any."""
    topics = sorted({c.topic for c in bag.connections if c.msgtype in types and c.msgcount})
    if requested in topics or (requested is None and len(topics) < 2):
        return requested or next(iter(topics), None)
    type_names = " or ".join(name.rpartition("/")[2] for name in types)
    raise Occ4dError(
        f"The {type_names} topics of {path} are: {', '.join(topics) or 'none'}. Choose one with "
        f"{option}."
    )


def _iter_messages(bag: Any, topic: str, start: int | None = None) -> Iterator[tuple[int, Any]]:
    """Yield a topic's messages with the nanoseconds at which they arrived, from `start` on."""
    connections = [connection for connection in bag.connections if connection.topic == topic]
    with _translate_errors(bag.paths[0]):
        for connection, arrival, content in bag.messages(connections, start):
            yield arrival, bag.deserialize(content, connection.msgtype)


def _get_time(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def _parse_cloud(message: Any, source: str, frame: int, has_labels: bool) -> Cloud:
    subject, fields = f"{source} (frame {frame})", {field.name: field for field in message.fields}

    def read_field(name: str) -> NDArray:
        if name not in fields or fields[name].datatype not in _FIELD_TYPES:
            raise Occ4dError(f"{subject} has no field `{name}`. Choose another with --topic.")
        dtype = "<>"[message.is_bigendian] + _FIELD_TYPES[fields[name].datatype]
        shape, strides = (message.height, message.width), (message.row_step, message.point_step)
        if 0 in shape:
            return np.zeros(0, dtype)
        try:
            return np.ndarray(shape, dtype, message.data, fields[name].offset, strides).ravel()
        except (TypeError, ValueError):
            raise Occ4dError(
                f"{subject} is truncated: {len(message.data)} bytes are too few for its "
                f"{shape[0]} x {shape[1]} points. Remove the message."
            ) from None

    points = np.stack(list(map(read_field, "xyz")), axis=1, dtype=np.float32)
    # A cloud that is not dense declares that NaN marks a beam without a return.
    rows = slice(None) if message.is_dense else np.isfinite(points).all(1)
    labels = convert_labels(read_field("label")[rows], subject) if has_labels else None
    return Cloud(source, points[rows], labels)


def _read_poses(
    bag: Any, path: Path, frame_id: str, times: NDArray, options: ReaderOptions
) -> tuple[NDArray | None, str]:
    """Return the (N, 4, 4) poses of the frame `frame_id` at `times`, if any, and their source."""
    if options.odometry:
        return None, ""
    if options.poses:
        if (timed_poses := read_timed_poses(options.poses)) is None:
            raise Occ4dError(f"{options.poses} has no times. Give a bag's poses in TUM's form.")
        return sample_poses(*timed_poses, times, str(options.poses)), str(options.poses)
    tree = TransformTree()
    for topic in sorted({c.topic for c in bag.connections if c.msgtype in TRANSFORMS}):
        for _, message in _iter_messages(bag, topic):
            for link in message.transforms:
                frames = link.header.frame_id, link.child_frame_id
                time = None if topic.endswith("_static") else _get_time(link)
                tree.add(*frames, time, link.transform.translation, link.transform.rotation)
    if options.pose_topic is None and (world := tree.find_world_frame(frame_id)):
        return tree.look_up(world, frame_id, times, f"tf of {path}"), f"tf, in the frame {world}"
    if (topic := _choose_topic(bag, path, POSES, options.pose_topic, "--pose-topic")) is None:
        return None, ""
    trajectory = TransformTree()
    for _, message in _iter_messages(bag, topic):
        pose = getattr(message.pose, "pose", message.pose)  # Odometry's has a covariance
        trajectory.add("world", "body", _get_time(message), pose.position, pose.orientation)
    world_from_body = trajectory.look_up("world", "body", times, f"{topic} of {path}")
    body = getattr(message, "child_frame_id", "") or frame_id
    return world_from_body @ tree.look_up(body, frame_id, times, f"tf of {path}"), topic
