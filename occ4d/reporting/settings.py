"""The settings that must be equal for scores to be comparable, and their descriptions."""

import json
from collections.abc import Container
from dataclasses import dataclass

from occ4d.reporting.schema import Labels, Result

UNKNOWN = "unknown"
_DEFAULT_PERIOD = 0.5
_CAMERA_COUNT = 6
_VAL_SCENES = 150  # of nuScenes
# The window counts of the published scores, by data set, split, frame period and protocol.
OFFICIAL_WINDOWS = {
    ("occ3d-nuscenes", "val", 0.5, "strict"): 4669,
    ("occ3d-nuscenes", "val", 0.5, "gast"): 4669,
    ("occ3d-nuscenes", "val", 0.5, "geniedrive"): 4669,
    ("occ3d-nuscenes", "val", 0.5, "occworld"): 4219,
    ("occ3d-nuscenes", "val", 0.5, "i2world"): 4519,
    ("occ3d-nuscenes", "val", 0.5, "dome"): 150,
    ("occ3d-nuscenes", "val", 0.5, "dome-8s"): 150,
    ("occ3d-waymo", "val", 0.5, "i2world-padded"): 7994,
    ("occ3d-waymo", "val", 0.1, "i2world-padded"): 39962,
    ("nuscenes", "val", 0.5, "lightrocc"): 5119,
    ("nuscenes", "val", 0.5, "cam4docc"): 5119,
}
DATASETS = {
    "occ3d-nuscenes": "Occ3D-nuScenes",
    "occ3d-waymo": "Occ3D-Waymo",
    "nuscenes": "nuScenes",
    "demo-world": "Demo world",
    "recording": "Recording",
    UNKNOWN: "Unknown data set",
}
# The fields of `Setting` that describe what a method received, and not how it was scored.
INPUT_FIELDS = ("input", "trajectory", "cameras", "pose_noise")
_FIELD_TITLES = dict(dataset="data set", format="layout", extent="part of the split")
_FIELD_TITLES |= dict(windows="window count", labels="label type", cameras="camera rig")
_FIELD_TITLES |= dict(content="label content", definition="protocol definition")
_EMPTY_VALUES = dict(extent="complete", cameras="complete", definition="built in")
_HEADLINES = dict(lightrocc=("IoU", "avg"), cam4docc=("IoU", "fut"))


def get_headline_key(protocol: str) -> tuple[str, str]:
    """Return the metric that ranks a protocol's rows. A result's intervals have the same span."""
    return _HEADLINES.get(protocol, ("mIoU", "avg"))


@dataclass(frozen=True)
class Setting:
    """An evaluation setting. Rows share a table only if all fields are equal.

    Attributes:
        extent: how the windows differ from a complete official split; empty if they don't.
        fingerprint: of those windows, if the result has one.
        labels: an instance label's record as JSON, or the name of labels that occ4d can't build.
        cameras: how the cameras differ from the complete rig.
        definition: of a custom protocol, as JSON.
        content: the hashes of the labels and masks, where results differ in nothing else.
    """

    dataset: str
    format: str
    split: str
    frame_period: float
    protocol: str
    input: str
    trajectory: str
    extent: str = ""
    windows: int | None = None
    fingerprint: str = ""
    labels: str = ""
    mask: str = ""
    cameras: str = ""
    definition: str = ""
    pose_noise: float = 0.0
    content: str = ""

    @property
    def traceable(self) -> bool:
        """Whether its rows are known to have been scored on the same windows."""
        return not self.extent or bool(self.fingerprint)

    @property
    def unranked_reason(self) -> str:
        """The reason why no row of this setting can be ranked, or an empty string."""
        return self.describe_unknown_fields()

    def describe_unknown_fields(self, ignored_fields: Container[str] = ()) -> str:
        """Return why scores of this setting compare with no others, or an empty string."""
        keys = [key for key in ("protocol", "input", "trajectory") if key not in ignored_fields]
        unknown = [key for key in keys if vars(self)[key] == UNKNOWN]
        reasons = [f"unknown {' and '.join(unknown)}"] if unknown else []
        if not self.traceable:
            reasons.append("the result doesn't say which windows it scored")
        return "; ".join(reasons)

    @property
    def data_title(self) -> str:
        parts = [DATASETS.get(self.dataset, self.dataset)]
        if self.split != UNKNOWN:
            parts[0] += f" {self.split}"
        if self.format != self.dataset:
            parts[0] += f" in the layout of {DATASETS.get(self.format, self.format)}"
        if self.frame_period != _DEFAULT_PERIOD or self.format == "occ3d-waymo":
            parts.append(f"{1 / self.frame_period:g} Hz")
        parts += [self.extent, self.mask and f"{self.mask} mask", self._describe_labels()]
        return ", ".join(filter(None, parts))

    @property
    def title(self) -> str:
        protocol = "unknown protocol" if self.protocol == UNKNOWN else self.protocol
        if self.definition:
            protocol += " (own definition)"
        return f"{protocol} · {self.input_title}"

    @property
    def input_title(self) -> str:
        modality = " ".join(filter(None, [self.input, "input", self.cameras]))
        noise = f" · pose noise {self.pose_noise:g}" if self.pose_noise else ""
        return f"{modality} · {self.trajectory} trajectory{noise}"

    @property
    def details(self) -> list[str]:
        """The details that distinguish tables with the same titles."""
        noun = "window" if self.windows == 1 else "windows"
        details = [f"{self.windows:,} {noun}"] if self.windows else []
        if self.fingerprint:
            details.append(f"fingerprint {self.fingerprint}")
        details += filter(None, [self.content, self.definition])
        if labels := self._parse_labels():
            details.append(f"filter {labels.filter}, classes {', '.join(labels.classes)}")
            details += [f"shapes {labels.shapes.sha256[:16]}"] if labels.shapes else []
        return details

    def describe_differences(self, other: "Setting") -> dict[str, str]:
        """Return, by field name, each reason why scores do not compare with those of `other`."""
        descriptions = {}
        for name, value in vars(self).items():
            if value != vars(other)[name]:
                title = _FIELD_TITLES.get(name, name.replace("_", " "))
                actual, expected = self._describe_field(name), other._describe_field(name)
                if name == "labels" and actual == expected:
                    descriptions[name] = "the labels have another filter, classes or shapes"
                else:
                    descriptions[name] = f"the {title} is {actual}, not {expected}"
        return descriptions

    def _describe_field(self, name: str) -> str:
        value = self._describe_labels() if name == "labels" else vars(self)[name]
        if name in ("dataset", "format"):
            return DATASETS.get(value, value)
        return _EMPTY_VALUES.get(name, "none") if value in ("", None) else str(value)

    def _parse_labels(self) -> Labels | None:
        return Labels(**json.loads(self.labels)) if self.labels.startswith("{") else None

    def _describe_labels(self) -> str:
        if (labels := self._parse_labels()) is None:
            return self.labels
        shapes = f" with {labels.shapes.name} shapes" if labels.shapes else ""
        return f"{labels.source} labels{shapes}{' (bbox-aware)' if labels.bbox_aware else ''}"


def serialise_labels(labels: Labels) -> str:
    return json.dumps(labels.model_dump() | dict(classes=sorted(labels.classes)), sort_keys=True)


def build_setting(result: Result, protocol: str) -> Setting:
    data, extent = result.data, _describe_extent(result, protocol)
    cameras = []
    if 0 < len(data.cameras) < _CAMERA_COUNT:
        cameras.append(f"of {', '.join(sorted(data.cameras))}")
    if data.missing_cameras:
        cameras.append(f"without {', '.join(sorted(data.missing_cameras))}")
    return Setting(
        dataset=data.dataset,
        format=data.format or data.dataset,
        split=data.split,
        frame_period=data.frame_period,
        protocol=protocol,
        input=result.input,
        trajectory=result.trajectory,
        windows=result.scores[protocol].windows,
        extent=extent,
        fingerprint=(extent and data.fingerprint) or "",
        labels=serialise_labels(data.labels) if data.labels else "",
        mask=data.mask or "",
        pose_noise=result.pose_noise,
        cameras=" ".join(cameras),
        definition=json.dumps(definition)
        if (definition := result.scores[protocol].definition)
        else "",
    )


def _describe_extent(result: Result, protocol: str) -> str:
    data, windows = result.data, result.scores[protocol].windows
    official = OFFICIAL_WINDOWS.get((data.dataset, data.split, data.frame_period, protocol))
    if data.is_complete is None:  # an older result, so infer completeness from its counts
        is_complete = bool(official) and data.scenes == _VAL_SCENES and data.every_window
    else:
        is_complete = data.is_complete and bool(data.scenes_official)
    if is_complete and not data.synthetic:
        if not data.is_default_task:
            return "unofficial (another grid or other classes)"
        if official in (None, windows):
            return ""
        category = "unofficial" if (windows or 0) > (official or 0) else "partial"
        return f"{category} (the published windows number {official:,})"
    category = (
        "synthetic" if data.synthetic else "own" if data.dataset == "recording" else "partial"
    )
    if data.scenes is None:
        return category if data.synthetic else "perhaps partial"
    total = max(data.scenes_official or data.scenes_listed or 0, data.scenes)
    scenes = f"{data.scenes} of {total}" if total > data.scenes else str(total)
    prefix = "" if data.every_window else "some windows of "
    return f"{category} ({prefix}{scenes} {'scene' if total == 1 else 'scenes'})"
