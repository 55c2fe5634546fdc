"""`occ4d export`: write a model as ONNX, after verifying it with ONNX Runtime."""

import json
import logging
import warnings
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from torch import Tensor

from occ4d.apis.loading import load_model, load_windows
from occ4d.commands.examples import compute_agreement, open_example_data
from occ4d.commands.options import choose_checkpoint, has_data_root, resolve_command_config
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.fileio.outputs import ONNX_MODEL, check_output_file
from occ4d.models.forecaster import Forecaster

OPSET = 18
MIN_AGREEMENT = 0.999


class _Graph(torch.nn.Module):
    def __init__(self, model: Forecaster, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.graph(dict(zip(self.names, inputs, strict=True))).values())


def run_command(args: Namespace) -> None:
    report = export(
        resolve_command_config(args), choose_checkpoint(args), args.out, has_data_root(args)
    )
    for side in "inputs", "outputs":
        print(f"{side.title()}:", *(f"  {n:<22}{s}" for n, s in report[side].items()), sep="\n")
    fractions = " and ".join(f"{fraction:.3%}" for fraction in report["agreement"])
    print(
        f"Wrote {args.out}. In two windows, ONNX Runtime agrees on {fractions} of occupied voxels."
    )


@torch.no_grad()
def export(
    config: Config, checkpoint: str | Path | None, out: Path, use_test_split: bool = False
) -> dict[str, Any]:
    """Write the plain fp32 model for one window, and return its inputs, outputs and agreements.

    Args:
        use_test_split: check on windows of the config's test split, not of the demo world.
    """
    if out.suffix != ".onnx":
        raise Occ4dError(f"{out} is not an ONNX file's name. End --out with .onnx.")
    check_output_file(out, ONNX_MODEL)
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise Occ4dError("Export needs the extra `onnx`: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    model = load_model(config, checkpoint).cpu()
    if not hasattr(model, "graph"):
        raise Occ4dError(f"{config.model.type} has no graph to export. Use it from Python.")
    model.set_execution("plain")
    with open_example_data(config, model, use_test_split, windows=4) as source:
        dataset = load_windows(config, model, **source)
        windows = [pseudo_collate([dataset[index]]) for index in (0, len(dataset) - 1)]
    feeds = [model.graph_inputs(model.data_preprocessor(window)["inputs"]) for window in windows]
    expected_outputs = [model.graph(feed) for feed in feeds]
    for name in "torch.onnx", "onnx_ir":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), atomic_path(out) as temporary_path:
        warnings.simplefilter("ignore")  # about the exporter's own internals
        program: Any = torch.onnx.export(
            _Graph(model, list(feeds[0])).eval(),
            tuple(feeds[0].values()),
            input_names=list(feeds[0]),
            output_names=list(expected_outputs[0]),
            opset_version=OPSET,
            optimize=False,  # it takes minutes, and a runtime optimises the graph itself
            verbose=False,
        )
        program.model.metadata_props["occ4d"] = json.dumps(config.model.to_dict(), default=str)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.save(temporary_path, external_data=False)
        onnxruntime.set_default_logger_severity(3)  # errors alone
        session, agreements = onnxruntime.InferenceSession(temporary_path), []
        for feed, expected in zip(feeds, expected_outputs, strict=True):
            arrays = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
            actual = dict(zip(expected, map(torch.from_numpy, arrays), strict=True))
            first, second = (model.graph_voxels(outputs) for outputs in (actual, expected))
            agreements.append(compute_agreement(first, second, model.layout.free))
        if min(agreements) < MIN_AGREEMENT:
            raise Occ4dError(
                f"ONNX Runtime agrees with PyTorch on only {min(agreements):.3%} of occupied "
                "voxels, so nothing was written. Nearly untrained weights can cause this through "
                "tied scores. Otherwise, upgrade onnxruntime and onnxscript."
            )
    return dict(
        inputs=_format_shapes(feeds[0]),
        outputs=_format_shapes(expected_outputs[0]),
        agreement=agreements,
    )


def _format_shapes(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {n: f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for n, t in tensors.items()}
