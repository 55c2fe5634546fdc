"""Importing this registers all of the core's modules; configs name it in `custom_imports`."""

from occ4d.datasets import camera_dataset, occ3d_dataset, samplers  # noqa: F401
from occ4d.datasets.readers import waymo  # noqa: F401
from occ4d.datasets.recordings import datasets  # noqa: F401
from occ4d.datasets.transforms import augmentations, maps  # noqa: F401
from occ4d.engine import (  # noqa: F401
    checkpoints,
    evaluation_loops,
    hooks,
    launch,
    loops,
    muon,
    progress,
    resuming,
    saving,
    visualization_hook,
)
from occ4d.evaluation.instance import metric as instance_metric  # noqa: F401
from occ4d.evaluation.instance import query_analysis  # noqa: F401
from occ4d.evaluation.semantic import metric  # noqa: F401
from occ4d.models import (  # noqa: F401
    baselines,
    bev_encoder,
    box_baselines,
    data_preprocessor,
    layers,
    losses,
    patch_codec,
)
