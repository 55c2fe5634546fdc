"""What each setting affects. Every hash and comparison of two runs selects its keys here."""

from collections.abc import Mapping
from enum import Flag, auto


class Effect(Flag):
    WEIGHTS = auto()  # how they are trained
    FORECASTS = auto()  # what given weights predict for a window
    WINDOWS = auto()  # which split and labels are scored
    SUBSET = auto()  # which of those windows are left out
    SCORES = auto()  # how forecasts are scored
    EXECUTION = auto()  # speed and rounding
    SEED = auto()  # which repetition of an experiment a run is
    LOCATION = auto()  # where files are; content hashes stand for them
    LOGGING = auto()  # what a run reports and keeps
    DRIVER = auto()  # how one invocation is started


def _classify(**names: str) -> dict[str, Effect]:
    return {name: Effect[effect] for effect, text in names.items() for name in text.split()}


# An unlisted top-level key affects the weights, unless its name starts with `val_` or `test_`.
CONFIG = _classify(
    SEED="randomness",
    LOCATION="load_from",
    LOGGING="default_hooks log_processor custom_imports demo",
    DRIVER="work_dir launcher log_level resume data_root env_cfg visualizer",
)
LOADER = _classify(DRIVER="num_workers persistent_workers pin_memory")
# An unlisted model setting, at any depth, affects the forecasts.
MODEL = _classify(
    EXECUTION="execution precision stream with_cp compiled cuda_graphs",
    WEIGHTS="init_cfg dropout lovasz_bins",
    SCORES="reconstruct",
)
DATASET = _classify(
    FORECASTS="type history future rate metainfo history_root cameras missing_cameras",
    WINDOWS="split release ann_file pad_edges mask labels labels_root check_poses",
    SUBSET="scenes window_stride indices",
    LOCATION="data_root",
    DRIVER="with_future",
)
METRIC = _classify(SCORES="type protocols ray_iou radius")


def select_settings(table: Mapping[str, Effect], effects: Effect) -> tuple[str, ...]:
    """Return the names in `table` that have one of `effects`."""
    return tuple(name for name, effect in table.items() if effect in effects)
