"""`occ4d convert-weights`: turn the authors' published file into an ordinary checkpoint."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import torch
from mmengine.config import Config

from occ4d.apis.loading import build_model, get_test_metainfo
from occ4d.commands.options import resolve_command_config
from occ4d.engine.checkpoints import build_metadata, read_checkpoint
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.fileio.outputs import CONVERTED_CHECKPOINT, check_output_file
from occ4d.models.published_weights import PublishedWeights
from occ4d.provenance.hashes import hash_weights
from occ4d.provenance.model_settings import add_defaults
from occ4d.provenance.record import Training

_WEIGHTS_KEYS = ("state_dict", "model")  # of a file that also holds a training state


def run_command(args: Namespace) -> None:
    config = resolve_command_config(args)
    tensor_count = convert_weights(config, args.file, args.out)
    trajectory = config.model.get("trajectory")
    print(f"Wrote {args.out} from all {tensor_count} tensors, with model.trajectory={trajectory}.")


def convert_weights(config: Config, source: Path, out: Path) -> int:
    """Write `source` as a checkpoint of `config`, and return its number of tensors."""
    if out.suffix != ".pth":
        raise Occ4dError(f"{out} is not a checkpoint's name. End --out with .pth.")
    check_output_file(out, CONVERTED_CHECKPOINT)
    weights, model = read_published_weights(source), build_model(config).cpu()
    model.load_published(weights)
    weights.check_all_read()
    state = model.state_dict()
    training = Training(initial_weights_hash=hash_weights(state)).model_dump()
    meta = dict(
        occ4d=build_metadata(model, config, training) | dict(converted_from=source.name),
        cfg=config.pretty_text,
        experiment_name=Path(config.filename).stem,
        dataset_meta=add_defaults(get_test_metainfo(config)),
    )
    with atomic_path(out) as temporary_path:
        torch.save(dict(meta=meta, state_dict=state), temporary_path)
    return len(weights.tensors)


def read_published_weights(path: Path) -> PublishedWeights:
    """Read a bare state dict or a training checkpoint, with or without DDP's key prefix."""
    content = read_checkpoint(path)
    if not isinstance(content, Mapping):
        raise Occ4dError(f"{path} is not a mapping from keys to tensors. Give the authors' file.")
    if isinstance(meta := content.get("meta"), Mapping) and "occ4d" in meta:
        raise Occ4dError(f"{path} is already a checkpoint of occ4d. Use it as it is.")
    tensors = next(
        (content[k] for k in _WEIGHTS_KEYS if isinstance(content.get(k), Mapping)), content
    )
    prefix = "module." if all(str(key).startswith("module.") for key in tensors) else ""
    return PublishedWeights({str(k).removeprefix(prefix): v for k, v in tensors.items()}, path)
