"""The peers' golden outputs, and the weights that they were computed with."""

import json
import zlib

import numpy as np
import torch


def draw_weights(directory, scale):
    """Return a file's tensors. `scale(key, normals)` gives a tensor from its standard normals."""
    tensors = {}
    for entry in json.loads((directory / "keys.json").read_text())["state_dict"]:
        key = entry["key"]
        normals = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(entry["shape"])
        values = scale(key, normals)
        if values is None:
            if key.endswith("bias"):
                values = 0.1 * normals
            elif normals.ndim == 1 or ".ln." in key:
                values = 1 + 0.1 * normals
            else:
                values = normals / np.sqrt(normals[0].size)
        np.testing.assert_allclose(values.sum(), entry["filled_sum"], atol=0.01, err_msg=key)
        tensors[key] = torch.from_numpy(values.astype(np.float32))
    return tensors


def record_outputs(modules):
    """Return a dict that receives the list of each named module's outputs."""
    outputs = {name: [] for name in modules}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, __, output, name=name: outputs[name].append(output))
    return outputs


def assert_sure_labels_match(labels, expected, is_sure):
    agreement = (np.asarray(labels)[:, ::4, 1::4] == expected)[is_sure].mean()
    print(f"{agreement:.4%} of the sure labels are equal")
    assert agreement >= 0.995, agreement
