"""LighTROcc's configs, narrowed to small images."""

from mmengine.dataset import pseudo_collate

from occ4d.apis.loading import build_model, build_windows
from occ4d.configuration.resolver import resolve_config
from occ4d.tasks import STAGES

SIZE = (128, 64)
STEPS = [dict(type="LoadInstances"), dict(type="PackCameraInputs")]


def get_small_camera_overrides(name="lightrocc"):
    """Overrides, with dotted keys, that keep every stage and need no download."""
    options = {"model.channels": 32, "model.decoder.queries": 24, "model.shape_head.gaussians": 4}
    options |= {"model.encoder.width": 8, "model.precision": "fp32", "model.min_confidence": 0.0}
    # Four untrained Gaussians must overlap to exceed `min_occupancy`, or every mask is empty.
    options["model.shape_head.reach"] = (2.0, 2.0, 0.4)
    config = resolve_config(name)
    if "pretrained" in config.model.encoder.backbone:
        options["model.encoder.backbone.pretrained"] = None
    for stage in (stage for stage in STAGES if config[f"{stage}_dataloader"]):
        options[f"{stage}_dataloader.num_workers"] = 0
        options[f"{stage}_dataloader.dataset.pipeline"] = [
            dict(type="LoadImages", size=SIZE),
            *STEPS,
        ]
    return options


def build_model_and_windows(root, name="lightrocc", data=(), **options):
    """Option keys use __ for dots, and start inside `model`; `data` changes the data set."""
    changes = {f"model.{key.replace('__', '.')}": value for key, value in options.items()}
    config = resolve_config(name, get_small_camera_overrides(name) | changes, root)
    return build_model(config), build_windows(config, **dict(data))


def build_batch(windows, *indices):
    return pseudo_collate([windows[index] for index in indices])


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, training=True), mode="loss")
