"""The fields that reports read from results and benchmarks.

The defaults apply to older files.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from occ4d.provenance.record import ContentHashes, Provenance, Record, flatten_settings

Percent = Annotated[float, Field(ge=0, le=100.001)]  # a mean of 100s may round upwards
Duration = Annotated[float, Field(ge=1e-6, le=1e9)]
Count = Annotated[int, Field(ge=0)]
Spans = dict[str, Percent | None]
_NON_METRIC_FIELDS = {"windows", "interval", "definition"}
_CLASS_FIELDS = {"mIoU_movable", "mIoU_static", "per_class", "IoU_moving", "vehicles_kept"}


class Shapes(Record, extra="allow"):
    name: str
    sha256: str = ""


class Labels(Record, extra="allow"):
    source: str
    classes: list[str] = Field(default_factory=list)
    filter: str = "unknown"
    shapes: Shapes | None = None
    bbox_aware: bool = False


class Data(ContentHashes):
    dataset: str = "unknown"
    format: str | None = None
    synthetic: bool = False
    release: str | None = None
    split: str = "unknown"
    frame_period: Duration = 0.5
    scenes: Count | None = None
    scenes_listed: Count | None = None
    scenes_official: Count | None = None
    every_window: bool = True
    is_complete: bool | None = Field(default=None, alias="whole")
    is_default_task: bool = Field(default=True, alias="usual_task")
    fingerprint: str | None = None
    mask: str | None = None
    history_root: str | None = None
    cameras: list[str] = Field(default_factory=list)
    missing_cameras: list[str] = Field(default_factory=list)
    labels: Labels | None = None

    def describe_content(self) -> str:
        hashes = dict(labels=self.labels_hash, masks=self.masks_hash)
        return ", ".join(f"{name} {digest}" for name, digest in hashes.items() if digest)


class Scores(Record):
    """The scores of one protocol."""

    windows: Count | None = None
    interval: dict[str, Annotated[list[Percent], Field(min_length=2, max_length=2)] | None] = Field(
        default_factory=dict
    )
    definition: dict[str, Any] | None = None
    mIoU: Spans | None = None
    IoU: Spans | None = None
    mIoU_movable: Spans | None = None
    mIoU_static: Spans | None = None
    IoU_moving: Spans | None = None
    vehicles_kept: Percent | None = None
    per_class: dict[str, Spans] | None = None
    AP: Spans | None = None
    RayIoU: Spans | None = None
    AP_ctr: Percent | None = None
    Recall_loc: Percent | None = None
    TSC: Percent | None = None
    VPQ: Percent | None = None

    def get_metrics(self) -> dict[tuple[str, str], float]:
        """Return the defined values by metric and span. The span is empty if a metric has none."""
        return {
            (metric, span): value
            for metric, spans in self.model_dump(exclude=_NON_METRIC_FIELDS | _CLASS_FIELDS).items()
            for span, value in (spans if isinstance(spans, dict) else {"": spans}).items()
            if value is not None
        }

    def dump_scores(self) -> dict[str, Any]:
        """Return the scores alone, nested as in the file."""
        return self.model_dump(exclude=_NON_METRIC_FIELDS, exclude_none=True)


class Run(Record):
    path: Path
    format_version: int = 1
    method: str
    model: dict[str, Any] | None = None
    images: Any = None
    precision: str | None = None


class Locations(Record):
    """The paths of a run, as they were given to it."""

    data_root: str | None = None
    forecasts: str | None = None
    config: str | None = None
    checkpoint: str | None = None


class PerScene(Record):
    """`protocols` stays packed until a comparison selects one."""

    protocols: dict[str, dict[str, Any]]
    tokens: dict[str, dict[str, str]]


class Result(Run, Provenance):
    data: Data = Field(default_factory=Data)
    scores: Annotated[dict[str, Scores], Field(min_length=1)]
    per_scene: PerScene | None = None
    locations: Locations = Field(default_factory=Locations)

    def get_experiment(self) -> dict[str, str]:
        inputs = self.data.model_dump(include={"history_root", "inputs_hash"})
        return super().get_experiment() | flatten_settings(inputs)


class Milliseconds(Record):
    tuned: Duration


class Benchmark(Run):
    hardware: str | None = None
    device: str = "device"
    ms: Milliseconds
