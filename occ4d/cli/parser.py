"""The commands' arguments."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from occ4d import __version__
from occ4d.configuration.catalogue import STATED_CHOICES
from occ4d.errors import Occ4dError

_SUMMARIES = dict(
    demo="Generate the demo world, train briefly, score beside the baselines and draw.",
    synth="Write the demo world, a synthetic data root for every config.",
    train="Train a config.",
    test="Score a checkpoint or a baseline under every protocol.",
    score="Score any method's saved forecasts under every protocol.",
    ablate="Train and test several configs over seeds, and print their mean and deviation.",
    compare="Compare results on the same windows: paired differences, and where they come from.",
    leaderboard="Rank results beside the published scores that they are comparable with.",
    forecast="Write forecasts and images for one window or for a scene.",
    show="Draw a label file, a saved forecast, or a scene of a data root.",
    labels="Measure a camera config's labels: density, shape fit, free space and time.",
    benchmark="Measure a model's size, and its plain, tuned and streamed speed.",
    convert_weights="Turn the authors' published file into an ordinary checkpoint.",
    export="Write a model as ONNX, if ONNX Runtime agrees with PyTorch.",
    check="List the errors in a data root.",
    list="List the shipped configs and their short names.",
    doctor="Check the installation, and print the device, precision and attention kernel.",
) | {"import": "Turn a raw LiDAR log into a recording."}
# Flags of MMDetection3D's tools that have no meaning here, and why.
_REJECTED_FLAGS = {
    "--ceph": "occ4d reads local files. Mount the bucket, and name it with --data-root",
    "--tta": "no protocol allows test-time augmentation. Leave it out",
    "--task": "the config says what is drawn. Leave it out",
    "--show": "occ4d opens no window. Write images with --show-dir, or use `occ4d show`",
    "--wait-time": "occ4d opens no window. Write images with --show-dir",
    "--score-thr": "images show what is scored. Set --cfg-options model.min_confidence",
}


class _RejectFlag(Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        flag = self.option_strings[0]
        raise Occ4dError(f"{flag} has no meaning here: {_REJECTED_FLAGS[flag]}.")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="occ4d", description="4D occupancy forecasting.")
    parser.add_argument("--version", action="version", version=f"occ4d {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, *groups: Callable) -> Callable:
        module = name.replace("-", "_")
        summary = _SUMMARIES[module]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=module)
        for add_group in groups:
            add_group(subparser.add_argument)
        return subparser.add_argument

    add = add_command("demo", _add_overrides)
    add("method", nargs="?", default="gast", help="gast (the default) or lightrocc")
    add("--work-dir", type=Path, default=Path("work_dirs/demo"), help="(default: %(default)s)")

    add = add_command("synth")
    add("out", type=Path, help="a new or empty directory")
    add("--seed", type=int, help="of the world (default: 0)")
    add("--train-scenes", type=int)
    add("--val-scenes", type=int)
    add("--frames", type=int, help="in each scene")
    add(
        "--parts",
        nargs="+",
        metavar="PART",
        help="of occ3d, stc, waymo, cameras, lidar and logs (default: all but logs)",
    )
    add("--traffic", help="regular (the default), or varied: closer to real traffic")

    add_command("import", _add_import_arguments)

    add = add_command(
        "train",
        _add_config_arguments,
        _add_overrides,
        _add_runner_arguments,
        _add_training_arguments,
    )
    add("--resume", nargs="?", const="auto", metavar="PATH", help="by default, the last checkpoint")

    add = add_command(
        "test",
        _add_config_arguments,
        _add_checkpoint_argument,
        _add_overrides,
        _add_runner_arguments,
        _add_scoring_arguments,
    )
    add("--out", type=Path, help="the result file (default: result.json beside the log)")
    add("--reconstruction", action="store_true", help="also decode and score the history")
    add("--calibration", action="store_true", help="also score the probabilities")
    add("--pose-noise", type=float, nargs="+", metavar="SD", help="test at each, in m and degrees")
    add("--show-dir", type=Path, metavar="DIR", help="draw each window beside its truth")
    add("--save-predictions", type=Path, metavar="DIR", help="keep the forecasts, for `score`")

    add = add_command("score", _add_data_arguments, _add_overrides, _add_scoring_arguments)
    add("directory", type=Path, metavar="PREDICTIONS", help="a directory of <scene>/<token>.npz")
    add("--out", type=Path, help="the result file")
    add("--config", help="the config of the test data (default: from the manifest)")
    add("--split", help="overrides the config's")
    add("--method", help="the name, overrides the manifest's")
    for key, choices in STATED_CHOICES.items():
        add(f"--{key}", choices=choices, help="overrides the manifest's")

    add = add_command(
        "ablate",
        _add_data_arguments,
        _add_overrides,
        _add_runner_arguments,
        _add_training_arguments,
    )
    add("configs", nargs="+", metavar="CONFIG", help="paths, or names from `occ4d list`")
    add("--seeds", type=int, nargs="+", metavar="SEED", help="(default: each config's own)")
    add("--vary", nargs="+", metavar=("KEY", "VALUE"), help="run each config with each value")
    add("--protocol", help="the protocol of the table (default: the headline one)")

    add = add_command("compare")
    add("reference", type=Path, metavar="RESULT", help="the reference result")
    add("results", nargs="+", type=Path, metavar="RESULT", help="each is compared with the first")
    add("--out", type=Path, help="a .md, .csv or .tex file (default: print plain text)")
    add("--protocol", help="(default: the first that all results have)")
    add("--mixed-inputs", action="store_true", help="accept methods that received other inputs")
    add(
        "--worst",
        type=_parse_positive_int,
        default=3,
        metavar="N",
        help="how many scenes with the largest losses to list (default: 3)",
    )

    add = add_command("leaderboard")
    add(
        "results",
        nargs="*",
        type=Path,
        metavar="RESULT",
        help="a result, a benchmark or a directory",
    )
    add("--out", type=Path, help="a .md, .csv or .html file (default: print Markdown)")
    add("--no-published", action="store_true", help="omit the quoted rows")

    add = add_command("forecast", _add_config_arguments, _add_checkpoint_argument, _add_overrides)
    add("--scene", required=True, help="its name, from any split")
    add("--frame", type=int, help="the present frame, counting from 0 (default: all)")
    add("--out", type=Path, required=True, help="a directory")

    add = add_command("show", _add_data_arguments, _add_overrides)
    add("file", nargs="?", type=Path, help="an .npz file of labels, or a saved forecast")
    add("--out", type=Path, required=True, help="a .png, .jpg, .gif, .mp4 or .rrd file")
    add("--view", choices=["3d", "bev", "error", "error-3d"], help="(default: 3d)")
    add("--scene", help="its name, from any split")
    add("--frame", type=int, help="counting from 0 (default: the whole scene)")
    add("--config", help="the config of the data (default: from the file or the root)")
    add("--size", type=int, help="of a panel's longer side, in pixels")
    add("--columns", type=int, help="the most time steps in a still image")
    add("--azimuth", type=float, help="degrees from behind the ego towards its left (default: 0)")
    add("--elevation", type=float, help="degrees above the horizon (default: 44)")
    add("--zoom", type=float, help="above 1, zooms in on the ego")

    add = add_command("labels", _add_config_arguments, _add_overrides)
    add("--split", help="overrides the config's")
    add("--out", type=Path, help="a JSON file")

    add = add_command("benchmark", _add_config_arguments, _add_checkpoint_argument, _add_overrides)
    add(
        "--repeats",
        type=_parse_positive_int,
        default=5,
        help="timed runs of each path (default: 5)",
    )
    add("--train", action="store_true", help="also a training step's time and memory")
    add("--amp", action="store_true", help="tuned training in mixed precision, on a GPU")
    add("--out", type=Path, help="a JSON file")

    add = add_command("convert-weights", _add_config_arguments, _add_overrides)
    add("file", type=Path, help="as the authors published it")
    add("--out", type=Path, required=True, help="a .pth file")

    add = add_command("export", _add_config_arguments, _add_checkpoint_argument, _add_overrides)
    add("--out", type=Path, required=True, help="an .onnx file")

    add = add_command("check", _add_data_arguments, _add_overrides)
    add("config", nargs="?", help="check this config's data (default: all data in the root)")
    add("--split", help="(default: all)")
    add("--out", type=Path, help="a JSON file, for every finding")

    add_command("list")
    add_command("doctor")
    return parser


def _add_import_arguments(add: Callable) -> None:
    add("source", type=Path, help="KITTI-style sequences, a nuScenes root, or a ROS 1 or 2 bag")
    add("--out", type=Path, required=True, help="a new recording, or one to add to")
    add("--split", default="val", help="of the new scenes (default: %(default)s)")
    add("--rate", type=_parse_positive_float, help="frames a second (default: the log's)")
    add("--no-labels", action="store_true", help="ignore the log's point labels or boxes")
    add("--scenes", nargs="+", metavar="SCENE", help="import only these of the source's logs")
    add("--name", help="of the scene (default: the log's)")
    add("--voxel-size", type=_parse_positive_float, help="in metres (default: 0.4)")
    direction: dict[str, Any] = dict(type=_parse_numbers_or_name, metavar="AXIS")
    add("--forward", **direction, help="in the sensor's axes: x, y, --forward=-x, or X,Y,Z")
    add("--up", **direction, help="as --forward (default: the ground's normal, near z)")
    add("--sensor-height", dest="height", type=float, help="metres above the ground")
    add(
        "--vehicle-extent",
        dest="extent",
        type=_parse_numbers_or_name,
        metavar="FRONT,REAR,LEFT,RIGHT",
        help="metres from the sensor, within which points are the vehicle's",
    )
    add("--poses", type=Path, help="the LiDAR's, in a KITTI, TUM, EuRoC or CSV file")
    add("--odometry", action="store_true", help="estimate the poses even if the log has some")
    add("--scan-rate", type=_parse_positive_float, help="in Hz, in place of times.txt")
    add("--drop-nan", action="store_true", help="leave out points that are NaN or infinite")
    add("--topic", help="a bag's PointCloud2 topic, if it has several")
    add("--pose-topic", help="a bag's Odometry or PoseStamped topic, in place of tf")
    add("--release", help="the nuScenes tables to read, such as v1.0-mini")


def _add_config_arguments(add: Callable) -> None:
    add("config", help="a path, or a name from `occ4d list`; for `test`, also a checkpoint alone")
    _add_data_arguments(add)


def _add_data_arguments(add: Callable) -> None:
    add("--data-root", help="the directory that contains gts/ or samples/")
    add("--release", help="the nuScenes tables to read, such as v1.0-mini")


def _add_checkpoint_argument(add: Callable) -> None:
    add(
        "checkpoint",
        nargs="?",
        type=lambda path: None if path == "none" else path,
        help="`none` or nothing for a baseline",
    )


def _add_overrides(add: Callable) -> None:
    add(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        type=_parse_assignment,
        metavar="KEY=VALUE",
        help="config overrides",
    )


def _add_runner_arguments(add: Callable) -> None:
    add("--split", help="overrides the config's")
    add("--work-dir", help="for logs and checkpoints (default: in work_dirs/)")
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    add("--local_rank", "--local-rank", type=int, default=0)
    for flag in _REJECTED_FLAGS:
        add(flag, nargs="?", action=_RejectFlag, help=SUPPRESS)


def _add_training_arguments(add: Callable) -> None:
    add("--amp", action="store_true", help="mixed precision, on a GPU")
    add("--sync_bn", choices=["none", "torch", "mmcv"], default="none", help="BatchNorm over GPUs")
    add("--auto-scale-lr", action="store_true", help="scale the learning rate by the total batch")


def _add_scoring_arguments(add: Callable) -> None:
    add("--scenes", nargs="+", metavar="SCENE", help="score only these of the split")
    add("--protocols", nargs="+", metavar="NAME", help="(default: all that fit the windows)")
    add("--mask", choices=["camera", "lidar"], help="score only the voxels that it observed")
    add("--ray-iou", action="store_true", help="also cast rays, which is slow")


def _parse_assignment(text: str) -> str:
    if "=" not in text:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def _parse_positive_float(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError("must be a positive number")
    return float(text)


def _parse_numbers_or_name(text: str) -> list[float] | str:
    return list(map(float, text.split(","))) if "," in text else text
