"""The `Training` record that a run stores in its checkpoints."""

from typing import Any

from mmengine.dist import is_main_process
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import Runner
from torch import nn

from occ4d.engine.launch import get_model
from occ4d.provenance.config_hashes import hash_training_config
from occ4d.provenance.hashes import combine_hashes, hash_scenes, hash_values, hash_weights
from occ4d.provenance.record import Training


def hash_training_content(runner: Runner, checkpoint: dict[str, Any] | None) -> Training:
    """Return the content hashes of a run that is about to train.

    Args:
        checkpoint: the one that it has loaded, if any.
    """
    if not is_main_process():  # only rank 0 writes checkpoints
        return Training()
    data = combine_hashes(hash_scenes(runner.train_dataloader.dataset))
    record = Training(
        data_hash=data.labels_hash and hash_values([data.inputs_hash, data.labels_hash]),
        masks_hash=data.masks_hash,
        initial_weights_hash=_hash_pretrained_weights(get_model(runner)),
    )
    if checkpoint is not None:
        stored = checkpoint["meta"]["occ4d"].get("training") or {}
        is_continued = runner._resume and all(
            stored.get(key) == getattr(record, key) for key in ("data_hash", "masks_hash")
        )
        # A run that resumes on other or unknown data is a new one, from the checkpoint's weights.
        record.initial_weights_hash = (
            stored.get("initial_weights_hash")
            if is_continued
            else hash_weights(checkpoint["state_dict"])
        )
    return record


def build_training_record(runner: Runner, hashes: Training, iterations: int) -> dict[str, Any]:
    return hashes.model_dump() | dict(
        recipe=hash_training_config(runner.cfg),
        seed=runner.seed,
        iterations=iterations,
        execution=get_model(runner).execution,
        precision="mixed" if isinstance(runner.optim_wrapper, AmpOptimWrapper) else "fp32",
    )


def _hash_pretrained_weights(model: nn.Module) -> str | None:
    """Hash the modules that load weights from a file or a hub. The seed determines the others."""
    weights = {
        f"{name}.{key}": tensor
        for name, module in model.named_modules()
        if getattr(module, "pretrained", None)
        or "Pretrained" in str(getattr(module, "init_cfg", ""))
        for key, tensor in module.state_dict().items()
    }
    return hash_weights(weights) if weights else None
