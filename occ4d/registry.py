"""Registries of scope `occ4d`, each a child of MMDetection3D's.

The runner warns about any registry that the default scope lacks, so the empty ones are here too.
"""

from occ4d import opencv  # noqa: F401 (before MMDetection3D, which loads OpenCV through mmcv)

# isort: split
from mmdet3d import registry as mmdet3d
from mmengine.registry import Registry


def _child(parent: Registry) -> Registry:
    return Registry(parent.name, parent=parent, scope="occ4d", locations=["occ4d.plugin"])


DATASETS = _child(mmdet3d.DATASETS)
DATA_SAMPLERS = _child(mmdet3d.DATA_SAMPLERS)
EVALUATOR = _child(mmdet3d.EVALUATOR)
HOOKS = _child(mmdet3d.HOOKS)
LOG_PROCESSORS = _child(mmdet3d.LOG_PROCESSORS)
LOOPS = _child(mmdet3d.LOOPS)
METRICS = _child(mmdet3d.METRICS)
MODELS = _child(mmdet3d.MODELS)
MODEL_WRAPPERS = _child(mmdet3d.MODEL_WRAPPERS)
OPTIMIZERS = _child(mmdet3d.OPTIMIZERS)
OPTIM_WRAPPERS = _child(mmdet3d.OPTIM_WRAPPERS)
OPTIM_WRAPPER_CONSTRUCTORS = _child(mmdet3d.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = _child(mmdet3d.PARAM_SCHEDULERS)
TRANSFORMS = _child(mmdet3d.TRANSFORMS)
VISBACKENDS = _child(mmdet3d.VISBACKENDS)
VISUALIZERS = _child(mmdet3d.VISUALIZERS)
