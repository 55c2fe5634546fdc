"""Loading the authors' checkpoints."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from occ4d.errors import Occ4dError
from occ4d.models.bev_encoder import BEVEncoder
from occ4d.models.layers import DeformableLayer
from occ4d.models.published_weights import PublishedWeights
from occ4d_gast.context import ConvGRU, PositionCodes, WorldPyramid
from occ4d_gast.decoders import FrameDecoder
from occ4d_gast.generation import GeometricWarp, MotionModulation
from occ4d_gast.pose_head import ReleasePoseHead

_STAGE_TYPES: dict[str, type] = dict(
    pose_head=ReleasePoseHead,
    encoder=BEVEncoder,
    warp=GeometricWarp,
    convolutions=type(None),
    modulation=MotionModulation,
    refinement=DeformableLayer,
    position_codes=PositionCodes,
    spatial_context=WorldPyramid,
    temporal_context=ConvGRU,
    self_attention=DeformableLayer,
    decoder=FrameDecoder,
)


# The settings of `gast-release` that no shape reveals.
_SETTINGS = {
    "warp.sampling": "nearest",
    "warp.padding": "border",
    "warp.align_corners": True,
    "refinement.nested_skip": True,
    "refinement.clamp_references": True,
    "spatial_context.centred_reads": False,
    "self_attention.nested_skip": True,
}


def load_release(model: Any, weights: PublishedWeights) -> None:
    """Fill a `GAST` that has the stages of `gast-release`."""
    differences = [n for n, kind in _STAGE_TYPES.items() if not isinstance(getattr(model, n), kind)]
    differences = differences or [
        n for n, value in _SETTINGS.items() if attrgetter(n)(model) != value
    ]
    if differences:
        raise Occ4dError(
            f"model.{differences[0]} differs from the authors' network. Convert their file with "
            "gast-release or gast-release-command."
        )
    weights.load(model.embedding, "class_embeds")
    model.encoder.load_published(weights, "encoder")
    _load_pose_head(model.pose_head, weights)
    weights.load(model.modulation.mlp[:3], "pose_embeds")
    weights.load(model.modulation.mlp[4], "adaLN_modulation.1")
    _load_deformable_layer(model.refinement, weights, "cross_deform_attn")
    _load_rows(model.position_codes.spatial, weights, "pos_embed", 1, -1)
    _load_rows(model.position_codes.temporal, weights, "temp_embed", 1, -1)
    weights.load(model.spatial_context.levels, "spatial_block.convs", _transpose_kernel)
    for index, merge in enumerate(model.spatial_context.merges):
        weights.load(merge, f"spatial_block.layers.{index}", _transpose_kernel)
    gru = model.temporal_context
    weights.load_each(
        (gru.to_input, gru.to_output), "temporal_block", ("input_proj", "output_proj")
    )
    for index, cell in enumerate(gru.cells):
        prefix = f"temporal_block.gru_layers.{index}"
        weights.load_each((cell.gates, cell.candidate), prefix, ("conv_gates", "conv_candidate"))
    weights.load(model.fusion, "update_block")
    _load_deformable_layer(model.self_attention, weights, "self_deform_attn")
    weights.load_each(model.decoder.layers, "decoder", ("conv_in", "block.0", "block.1", ""))


def _load_pose_head(head: ReleasePoseHead, weights: PublishedWeights) -> None:
    _load_rows(head.time_code, weights, "pose_encoder.pose_time_embedding", 1, -1)
    weights.load(head.embed_step, "pose_encoder.plan_input")
    weights.load(head.to_query, "pose_encoder.plan_encoder")
    weights.load(head.attention, "plan_attn")
    weights.load(head.mix, "plan_out")
    weights.load(head.to_steps, "plan_translation_output")


def _load_deformable_layer(layer: DeformableLayer, weights: PublishedWeights, prefix: str) -> None:
    _load_rows(layer.value_code, weights, f"{prefix}.level_embeds", 1)
    # Their offsets are pairs of column and row.
    weights.load(
        layer.to_offsets,
        f"{prefix}.layers.0.cross_attn.sampling_offsets",
        lambda tensor: tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1),
    )
    modules = {
        "cross_attn.attention_weights": layer.to_weights,
        "cross_attn.value_proj": layer.to_values,
        "cross_attn.output_proj": layer.to_output[0],
        "norm1": layer.attention_norm,
        "linear1": layer.feed_forward[0],
        "linear2": layer.feed_forward[3],
        "norm2": layer.output_norm,
    }
    weights.load_each(modules.values(), f"{prefix}.layers.0", modules)


def _load_rows(
    parameter: nn.Parameter, weights: PublishedWeights, key: str, *leading_shape: int
) -> None:
    """Load a tensor of the same rows as `parameter`, arranged in `leading_shape`."""
    rows = parameter.data.view(*leading_shape, parameter.shape[-1])
    rows.copy_(weights.read(key, rows.shape))


def _transpose_kernel(tensor: Tensor) -> Tensor:
    """Their shared map has its rows along y, and ours along x."""
    return tensor.mT if tensor.ndim == 4 else tensor
