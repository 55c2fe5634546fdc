"""The two forecasting tasks. Each model and data set class declares one as its `TASK`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from occ4d.fileio import forecasts
from occ4d.fileio.archives import Archive, open_archive
from occ4d.structures import Forecast, InstanceSample, Layout, OccupancySample

STAGES = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Task:
    """What is forecast. A model's input modality is separate: see `Forecaster.INPUT`.

    Attributes:
        name: of what is forecast, for messages.
        baseline: the shipped config that has its default data set and metric, and no weights.
        label_pipeline: the transforms that load its labels and no images.
        dataset_keys: the data set arguments that a config may set at its top level, each with the
            stages that it applies to.
        demo_part: the part of the demo world that has its data.
        read_archive: reads one window's saved forecast.
    """

    name: str
    sample_type: type[OccupancySample] | type[InstanceSample]
    baseline: str
    label_pipeline: tuple[Mapping[str, Any], ...]
    dataset_keys: Mapping[str, tuple[str, ...]]
    demo_part: str
    read_archive: Callable[[Archive, Layout], Forecast]

    def read_forecast(self, path: Path, layout: Layout) -> Forecast:
        with open_archive(path, forecasts.HINT) as archive:
            return self.read_archive(archive, layout)


OCCUPANCY = Task(
    name="semantic grids",
    sample_type=OccupancySample,
    baseline="copy-last",
    label_pipeline=(dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")),
    dataset_keys=dict(history_root=STAGES, labels_root=STAGES, mask=("val", "test")),
    demo_part="occ3d",
    read_archive=forecasts.read_semantic_forecast,
)
INSTANCES = Task(
    name="instances",
    sample_type=InstanceSample,
    baseline="static-boxes",
    label_pipeline=(dict(type="LoadInstances"), dict(type="PackCameraInputs")),
    dataset_keys=dict(labels=STAGES, missing_cameras=STAGES),
    demo_part="cameras",
    read_archive=forecasts.read_instance_forecast,
)
TASKS = OCCUPANCY, INSTANCES


def detect_file_task(path: Path) -> Task:
    """Return the task of a saved forecast, from the names of its arrays."""
    return INSTANCES if forecasts.has_instances(path) else OCCUPANCY
