"""Format results as text tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

from occ4d.fileio.text_tables import format_table
from occ4d.provenance.record import ContentHashes, Provenance

RESULT_FORMAT_VERSION = 1
Result = Mapping[str, Any]
Keys = tuple[str, ...]


def format_score_table(results: Mapping[str, Result]) -> str:
    """Format one row for each protocol and method.

    `results` maps method names to results on the same split.
    """
    first = next(iter(results.values()))
    tables: dict[tuple[Keys, ...], list[list[str]]] = {}
    for protocol, scores in first["scores"].items():
        columns = _get_columns(protocol, scores)
        rows = tables.setdefault(columns, [["", "", "windows", *map(" ".join, columns)]])
        for name, result in results.items():
            method_scores = result["scores"].get(protocol, {})
            values = [_format_score(_get_nested(method_scores, keys)) for keys in columns]
            label = name if len(results) > 1 else ""
            rows.append([protocol, label, str(method_scores.get("windows", 0)), *values])
    notes = [note for name, result in results.items() for note in _format_notes(name, result)]
    blocks = [describe_data(first), *(format_table(rows, 2) for rows in tables.values())]
    blocks += [
        format_query_table(result["queries"]) for result in results.values() if "queries" in result
    ]
    return "\n\n".join([*blocks, "\n".join(notes)])


def format_seed_table(results: Mapping[str, Sequence[Result]], protocol: str | None = None) -> str:
    """Format each method's mean and standard deviation over seeds, in one table per data set.

    Args:
        protocol: the protocol to show. If None, or if a result lacks it, that result's first.
    """
    tables: dict[tuple[str, str], list[list[str]]] = {}
    for name, runs in _split_experiments(results):
        protocol_name = (
            protocol
            if protocol and protocol in runs[0]["scores"]
            else next(iter(runs[0]["scores"]))
        )
        columns = _get_headline_columns(protocol_name)
        if "depth_L1" in runs[0]["scores"][protocol_name]:
            columns += ("depth_L1", "avg"), ("chamfer", "avg")
        heading = (
            f"{describe_data(runs[0], protocol_name)}\n"
            f"protocol {protocol_name}, mean ± standard deviation"
        )
        titles = ["", "input", "trajectory", "seeds", *map(" ".join, columns), "minutes"]
        values = [
            [_get_nested(run["scores"][protocol_name], keys) for run in runs] for keys in columns
        ]
        cells = map(_format_mean_and_deviation, [*values, [run.get("minutes") for run in runs]])
        label = f"{name} (tuned on val)" if runs[0].get("tuned_on_val") else name
        row = [label, runs[0]["input"], runs[0]["trajectory"], str(len(runs)), *cells]
        data = [
            runs[0]["data"].get(key)
            for key in ("fingerprint", "labels", "labels_hash", "masks_hash")
        ]
        tables.setdefault((heading, repr(data)), [titles]).append(row)
    return "\n\n".join(
        f"{heading}\n\n{format_table(rows, 3)}" for (heading, _), rows in tables.items()
    )


def _split_experiments(
    results: Mapping[str, Sequence[Result]],
) -> Iterator[tuple[str, list[Result]]]:
    """Yield the runs of each name that count as seeds. Data may have changed between them."""
    for name, runs in results.items():
        experiments: dict[str, list[Result]] = defaultdict(list)
        for run in runs:
            identity = [Provenance(**run).get_experiment(), ContentHashes(**run["data"])]
            experiments[repr(identity)].append(run)
        for number, seeds in enumerate(experiments.values(), 1):
            yield f"{name} (provenance {number})" if len(experiments) > 1 else name, seeds


def format_query_table(report: Mapping[str, Any]) -> str:
    """Format the `queries` part of a result."""
    curve = dict(report["curve"])
    thresholds = curve.pop("min_confidence")
    rows = [["queries", *curve]]
    for name, threshold in ("all", 0), ("confidence >= 0.5", 0.5), ("confidence >= 0.9", 0.9):
        rows.append(
            [
                name,
                *(_format_score(values[thresholds.index(threshold)]) for values in curve.values()),
            ]
        )
    return (
        f"{format_table(rows, 1)}\nAUC {_format_score(report['AUC'])}; a query is valid within "
        f"{report['radius']:g} m of one of {report['labels']} labels"
    )


def describe_data(result: Result, protocol: str | None = None) -> str:
    """Describe the data that `result` was scored on, with a warning if the split is partial."""
    data, scores = result["data"], result["scores"]
    windows = scores[protocol or next(iter(scores))]["windows"]
    official = data.get("scenes_official")
    text = (
        f"{data['dataset']}{' (synthetic)' if data['synthetic'] else ''}, split {data['split']}: "
        f"{windows} {'window' if windows == 1 else 'windows'}"
        f"{'' if data['every_window'] else ' (a subset)'} from {data['scenes']} "
        f"of {f'the official {official}' if official else data['scenes_listed']} scenes"
    )
    if not data.get("whole", True):
        text += "\nPARTIAL SPLIT: these scores don't compare with those of the whole one"
    if labels := data.get("labels"):
        shapes = f" with {labels['shapes']['name']} shapes" if labels["shapes"] else ""
        text += f"\nlabels: {labels['source']}{shapes}, filter {labels['filter']}"
        text += ", bbox-aware" if labels["bbox_aware"] else ""
    if data["synthetic"] and data.get("format") == "occ3d-waymo":
        text += "\nin the layout and classes of Occ3D-Waymo"
    if data.get("frame_period", 0.5) != 0.5:
        text += f"\nframes are {data['frame_period']:g} s apart"
    if mask := data.get("mask"):
        text += f"\nonly voxels that the {mask} observed"
    if missing := data.get("missing_cameras"):
        text += f"\nmissing cameras: {', '.join(missing)}"
    return text


def _get_columns(protocol: str, scores: Mapping[str, Any]) -> tuple[Keys, ...]:
    """Return the keys of the metrics that a table shows. The result file contains more."""
    if protocol == "cam4docc":
        return ("IoU", "cur"), ("IoU", "fut"), ("IoU", "weighted"), ("VPQ",)
    if protocol == "lightrocc":
        spans, last = product(("IoU", "AP"), ("cur", "fut", "avg")), list(scores["AP"])[-1]
        return *spans, ("AP", last), ("AP_ctr",), ("Recall_loc",), ("TSC",)
    rays = [("RayIoU", "avg")] if "RayIoU" in scores else []
    return *product(("mIoU", "IoU"), scores["mIoU"]), *rays


def _get_headline_columns(protocol: str) -> tuple[Keys, ...]:
    if protocol == "cam4docc":
        return _get_columns(protocol, {})
    if protocol == "lightrocc":
        return ("IoU", "avg"), ("AP", "avg"), ("AP_ctr",), ("Recall_loc",)
    return tuple(product(("mIoU", "IoU", "mIoU_movable", "mIoU_static"), ["avg"]))


def _format_notes(name: str, result: Result) -> list[str]:
    protocol, scores = next(iter(result["scores"].items()))
    attributes = (
        [] if result["input"] == "occupancy" else [f"from {result['input'].replace('-', ' ')}"]
    )
    if "mIoU" in scores:
        attributes.append(f"{result['trajectory']} trajectory")
    if result["trajectory"] == "command":
        attributes.append("which sees the future through the driving commands")
    if result.get("tuned_on_val"):
        attributes.append("tuned on val")
    if noise := result.get("pose_noise"):
        attributes.append(f"poses with noise of {noise:g} m and {noise:g}°")
    lines = [f"{name}: {', '.join(attributes)}"]
    if spans := {key: span for key, span in scores.get("interval", {}).items() if span}:
        listed = ", ".join(f"{key} {low:.2f} to {high:.2f}" for key, (low, high) in spans.items())
        lines.append(f"  {protocol}, 95 % interval over scenes: {listed}")
    if "mIoU_movable" in scores:
        movable, static = (
            _format_score(scores[f"mIoU_{group}"]["avg"]) for group in ("movable", "static")
        )
        lines.append(f"  {protocol}, mIoU of movable classes {movable} and of static ones {static}")
    if "IoU_moving" in scores:
        lines.append(f"  {protocol}, {_format_motion(scores)}")
    if "depth_L1" in scores:
        lines.append(f"  {protocol}, {_format_depth(scores)}")
    for key, title, unit in ("L2", "ego L2", "m"), ("collision", "collision rate", "%"):
        if key in scores:
            uniad, stp3 = (
                f"{scores[key][convention]['avg']:.2f} {unit}" for convention in ("uniad", "stp3")
            )
            lines.append(f"  {title} {uniad} (UniAD's convention), {stp3} (ST-P3's)")
    if calibration := scores.get("calibration"):
        lines.append(
            f"  calibration error {_format_score(calibration['ECE'])} %, "
            f"Brier {_format_score(calibration['Brier'])} %"
        )
    if "reconstruction" in result:
        lines.append(f"  reconstruction mIoU {_format_score(result['reconstruction']['mIoU'])}")
    return lines


def _format_motion(scores: Mapping[str, Any]) -> str:
    spans = (f"{span} {_format_score(value)}" for span, value in scores["IoU_moving"].items())
    text = f"moving IoU {', '.join(spans)}"
    if count := scores["moving_vehicles"]:
        text += f"; vehicles kept {_format_score(scores['vehicles_kept'])} % of {count}"
    if scores["windows_with_boxes"] < scores["windows"]:
        text += f" (in the {scores['windows_with_boxes']} windows with boxes)"
    return text


def _format_depth(scores: Mapping[str, Any]) -> str:
    spans = (f"{span} {_format_score(value)}" for span, value in scores["depth_L1"].items())
    relative, chamfer = (_format_score(scores[key]["avg"]) for key in ("depth_AbsRel", "chamfer"))
    return f"depth error {', '.join(spans)} m ({relative} %); Chamfer distance {chamfer} m²"


def _get_nested(scores: Any, keys: Keys) -> float | None:
    return reduce(lambda mapping, key: mapping.get(key) if mapping else None, keys, scores)


def _format_mean_and_deviation(values: Sequence[float | None]) -> str:
    defined = [value for value in values if value is not None]
    if len(defined) < 2:
        return _format_score(defined[0] if defined else None)
    return f"{statistics.fmean(defined):.2f} ± {statistics.stdev(defined):.2f}"


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.2f}"
