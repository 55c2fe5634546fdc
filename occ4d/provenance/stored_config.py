"""The test config of a checkpoint, from its stored settings alone. No stored code runs."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from occ4d.configuration.recordings import TYPES
from occ4d.errors import Occ4dError
from occ4d.provenance.model_settings import restore_model_config
from occ4d.provenance.settings import DATASET, METRIC
from occ4d.registry import DATASETS, METRICS, MODELS, TRANSFORMS

_DEFAULT_TYPES = {recording_type: default for default, recording_type in TYPES.items()}


def restore_test_overrides(
    meta: Mapping[str, Any], model_settings: Mapping[str, Any], path: str
) -> tuple[str, dict[str, Any]]:
    """Return the task's baseline config, and the overrides that make it the checkpoint's.

    Args:
        meta: the checkpoint's, whose `cfg` is the training config as text.
    """
    model = restore_model_config(model_settings, path)
    stored = _parse_assignments(str(meta.get("cfg", "")))
    try:
        dataset, evaluator = stored["test_dataloader"]["dataset"], stored["test_evaluator"]
        metrics = evaluator if isinstance(evaluator, list) else [evaluator]
        is_known = is_plain_dataset(dataset, "pipeline", "test_mode")
        is_known &= all(map(is_plain_metric, metrics))
        is_known &= all(_is_registered(step, TRANSFORMS) for step in dataset["pipeline"])
    except (KeyError, TypeError, AttributeError):
        is_known = False
    if not is_known:
        raise Occ4dError(
            f"{path} does not store test settings that use only occ4d's modules. Give its config "
            "before it: occ4d test CONFIG CHECKPOINT."
        )
    dataset["type"] = _DEFAULT_TYPES.get(dataset["type"], dataset["type"])  # the root decides
    overrides = {
        "model": dict(model, _delete_=True),
        "test_dataloader.dataset": dict(dataset, _delete_=True),
        "test_evaluator": metrics,
    }
    return MODELS.get(model["type"]).TASK.baseline, overrides


def get_config_name(meta: Mapping[str, Any]) -> str:
    """Return the training config's name, which mmengine stores with a timestamp."""
    return re.sub(r"_?\d{8}_\d{6}(_\d+)?$", "", str(meta.get("experiment_name", "")))


def is_plain_dataset(dataset: Mapping[str, Any], *extra_keys: str) -> bool:
    """Return whether a data set's stored config is safe to build."""
    # mmengine reads a string in `metainfo` as a file or a URL.
    has_paths = any(isinstance(value, str) for value in dataset.get("metainfo", {}).values())
    has_known_keys = dataset.keys() <= {*DATASET, *extra_keys}
    return _is_registered(dataset, DATASETS) and has_known_keys and not has_paths


def is_plain_metric(metric: Mapping[str, Any]) -> bool:
    return _is_registered(metric, METRICS) and metric.keys() <= METRIC.keys()


def _is_registered(config: Mapping[str, Any], registry: Any) -> bool:
    """`Registry.get` is avoided, since it imports any module that a dotted name specifies."""
    registry.import_from_location()
    return config["type"] in registry.module_dict and "_scope_" not in config


def _parse_assignments(text: str) -> dict[str, Any]:
    """Return the top-level assignments that consist of literals and `dict(...)` calls."""
    values = {}
    with suppress(SyntaxError, RecursionError, MemoryError, ValueError):
        for node in ast.parse(text).body:
            if isinstance(node, ast.Assign):
                with suppress(ValueError, TypeError):
                    values[ast.unparse(node.targets[0])] = ast.literal_eval(
                        _DictCalls().visit(node.value)
                    )
    return values


class _DictCalls(ast.NodeTransformer):
    """Rewrites `dict(key=value)` as a literal."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) != "dict":
            return node
        if node.args:
            return node.args[0]
        keys: list[Any] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        return ast.Dict(keys, [keyword.value for keyword in node.keywords])
