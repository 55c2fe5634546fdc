"""Reading the parts of a config, whichever wrappers they are in."""

from collections.abc import Iterator, Mapping
from typing import Any

from occ4d.registry import DATASETS
from occ4d.tasks import OCCUPANCY, STAGES, TASKS, Task

DATASET_KEYS = tuple(key for task in TASKS for key in task.dataset_keys)  # valid at the top level


def get_loader_configs(config: Any, stages: tuple[str, ...] = STAGES) -> list[Any]:
    return [loader for stage in stages if (loader := config.get(f"{stage}_dataloader"))]


def iter_dataset_configs(config: Any, stages: tuple[str, ...] = STAGES) -> Iterator[Any]:
    """Yield the configs of the stages' data sets, from inside any wrappers."""
    pending = [loader.dataset for loader in get_loader_configs(config, stages)]
    while pending:
        dataset = pending.pop()
        inner = [dataset.dataset] if "dataset" in dataset else dataset.get("datasets")
        if inner:
            pending += inner
        else:
            yield dataset


def get_dataset_task(dataset: Mapping[str, Any]) -> Task:
    """Return the task that the class of a data set's config declares."""
    dataset_class = dataset.get("type")
    if isinstance(dataset_class, str):
        dataset_class = DATASETS.get(dataset_class)
    return getattr(dataset_class, "TASK", OCCUPANCY)


def get_test_task(config: Any) -> Task:
    return get_dataset_task(next(iter_dataset_configs(config, ("test",))))


def get_datasets_accepting_key(config: Any, key: str) -> list[Any]:
    """Return the configs of the data sets that a top-level `key` applies to."""
    return [
        dataset
        for stage in STAGES
        for dataset in iter_dataset_configs(config, (stage,))
        if stage in get_dataset_task(dataset).dataset_keys.get(key, ())
    ]


def get_metric_configs(config: Any, stage: str = "test") -> list[Any]:
    evaluator = config.get(f"{stage}_evaluator") or []
    metrics = evaluator.get("metrics", evaluator) if isinstance(evaluator, Mapping) else evaluator
    return [metrics] if isinstance(metrics, Mapping) else list(metrics)


def get_image_crop(config: Any, stage: str) -> dict[str, Any] | None:
    """Return the `size` and `bottom` of a stage's images, or None if it loads none."""
    for dataset in iter_dataset_configs(config, (stage,)):
        for step in dataset.get("pipeline", ()):
            if isinstance(step, Mapping) and step["type"] == "LoadImages":
                return dict(size=list(step["size"]), bottom=step.get("bottom", 0.0))
    return None
