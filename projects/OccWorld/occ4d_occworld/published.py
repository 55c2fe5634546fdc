"""Loading the authors' checkpoint."""

from typing import Any

from occ4d.errors import Occ4dError
from occ4d.models.bev_encoder import BEVEncoder
from occ4d.models.published_weights import PublishedWeights
from occ4d_occworld.decoder import BEVDecoder

# The published decoder's layers, in running order.
_DECODER_NAMES = (
    *("conv_in", "mid.block_1", "mid.attn_1", "mid.block_2"),
    *("up.2.block.0", "up.2.attn.0", "up.2.block.1", "up.2.attn.1", "up.2.upsample.conv"),
    *("up.1.block.0", "up.1.block.1", "up.1.upsample.conv"),
    *("up.0.block.0", "up.0.block.1", ""),
)


def load_release(model: Any, weights: PublishedWeights) -> None:
    """Fill an `OccWorld` that has the stages of `occworld`."""
    transformer, quantiser = model.transformer, model.quantiser
    has_published_codec = isinstance(model.encoder, BEVEncoder) and isinstance(
        model.decoder, BEVDecoder
    )
    if transformer is None or not has_published_codec:
        raise Occ4dError("This is not the authors' network. Convert their file with occworld.")
    model.encoder.load_published(weights, "vae.encoder")
    weights.load_each(model.decoder.layers, "vae.decoder", _DECODER_NAMES)
    modules = {
        "vae.class_embeds": model.embedding,
        "vae.vqvae.quant_conv": quantiser.to_cells,
        "vae.vqvae.embedding": quantiser.codebook,
        "vae.vqvae.post_quant_conv": quantiser.to_latents,
        "pose_encoder.pose_encoder": model.planner.encoder,
        "pose_decoder.pose_decoder": model.planner.decoder,
        "transformer.temporal_embeddings": transformer.map_times,
        "transformer.pose_temporal_embeddings": transformer.pose_times,
        "transformer.downsamples": transformer.downsamples,
        "transformer.mid": transformer.middle.convs,
        "transformer.pose_mid": transformer.middle.perceptron,
        "transformer.upsamples": transformer.upsamples,
        "transformer.pose_up": transformer.pose_projections,
        "transformer.conv_out": transformer.to_logits,
        "transformer.pose_out": transformer.to_poses,
    }
    for side, stages in ("en", transformer.down), ("de", transformer.up):
        for index, stage in enumerate(stages):
            modules |= {
                f"transformer.temporal_attentions_{side}.{index}": stage.time_block,
                f"transformer.pose_attn_{side}.{index}": stage.pose_block,
                f"transformer.pose_{side}.{index}": stage.perceptron,
                f"transformer.{side}coders.{index}": stage.convs,
            }
    for prefix, module in modules.items():
        weights.load(module, prefix)
