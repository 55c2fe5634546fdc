"""GAST, stage by stage."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.geometry.poses import transform_map
from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.execution import compilable, replayable
from occ4d.models.forecaster import OccupancyForecaster
from occ4d.models.layers import fold_time, join_frames, select_frames, unfold_time
from occ4d.models.published_weights import PublishedWeights
from occ4d.models.stages import build_stage, check_stride
from occ4d.registry import MODELS
from occ4d.structures import Forecast, Observation, OccupancySample
from occ4d_gast.axes import AXES
from occ4d_gast.published import load_release


@MODELS.register_module()
class GAST(OccupancyForecaster):
    """Encode the past, generate the future's latents, give them context, and decode.

    Each stage is the config of a registered module; an optional stage is dropped if None.

    Args:
        channels: the number of latent channels.
        embedding_width: channels for each voxel of a column.
        axes: of ego steps and of the shared map: `ego`, or the release's `world`.
        supervised_frames: how many (history, future) frames a training step decodes, drawn at
            random; all by default.
        common: see `OccupancyForecaster`.
    """

    CLASS_WEIGHTS = ("embedding.",)
    FREE_SETTINGS = frozenset({"gain", "supervised_frames"})

    @classmethod
    def adapt_config(cls, config: Any, default: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        loss = config.get("loss_occupancy") or {}
        class_count = config.layout.num_classes
        if len(loss.get("class_weights") or ()) == len(default["classes"]) != class_count:
            loss["class_weights"] = None

    def __init__(
        self,
        encoder: dict,
        decoder: dict,
        loss_occupancy: dict,
        pose_head: dict | None = None,
        warp: dict | None = None,
        convolutions: dict | None = None,
        modulation: dict | None = None,
        refinement: dict | None = None,
        position_codes: dict | None = None,
        spatial_context: dict | None = None,
        temporal_context: dict | None = None,
        fusion: dict | None = None,
        self_attention: dict | None = None,
        loss_trajectory: dict | None = None,
        channels: int = 128,
        embedding_width: int = 8,
        supervised_frames: tuple[int, int] | None = None,
        axes: str = "ego",
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if axes not in AXES:
            raise Occ4dError(f"model.axes is {axes!r}. Use {' or '.join(AXES)}.")
        self.axes = AXES[axes]
        layout = self.layout
        rows, columns, heights = layout.grid.shape
        widths = dict(column_channels=heights * embedding_width, channels=channels)
        self.embedding = ClassEmbedding(layout.num_classes, embedding_width)
        self.encoder = build_stage(encoder, **widths)
        stride = self.encoder.stride
        commanded = dict(commands=True) if self.trajectory == "command" else {}
        self.pose_head = build_stage(pose_head, layout=layout, channels=channels, **commanded)
        self.warp = build_stage(warp)
        self.convolutions = build_stage(convolutions, channels=channels, frames=layout.future)
        self.modulation = build_stage(modulation, channels=channels, step_size=self.axes.STEP_SIZE)
        self.refinement = build_stage(refinement, channels=channels)
        self.position_codes = build_stage(
            position_codes,
            channels=channels,
            frames=layout.history + layout.future,
            size=(rows // stride, columns // stride),
        )
        self.spatial_context = build_stage(spatial_context, channels=channels)
        self.temporal_context = build_stage(temporal_context, channels=channels)
        paths = (self.spatial_context, self.temporal_context)
        context_channels = sum(path.out_channels for path in paths if path is not None)
        self.fusion = build_stage(fusion, inputs=channels + context_channels, outputs=channels)
        self.self_attention = build_stage(self_attention, channels=channels)
        self.decoder = build_stage(decoder, stride=stride, **widths)
        self.loss_occupancy = build_stage(loss_occupancy, layout=layout)
        self.loss_trajectory = build_stage(loss_trajectory)
        self.supervised_frames = supervised_frames or (layout.history, layout.future)
        # Commands reach further than the true poses do, so only `command` forecasts read them.
        self.predicts_path = self.pose_head is not None and (
            self.trajectory == "command" or not self.pose_head.commands
        )
        self._check_stages()

    def get_input_names(self) -> set[str]:
        trains_commands = self.training and self.pose_head is not None and self.pose_head.commands
        return (
            super().get_input_names()
            | self.axes.INPUTS
            | ({"commands"} if trains_commands else set())
        )

    def load_published(self, weights: PublishedWeights) -> None:
        load_release(self, weights)

    def compute_latents(
        self, observation: Observation, frames: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """Run all stages before the decoder.

        Args:
            frames: ascending indices into the H + F frames; at least one must be in the future.

        Returns:
            Their (B, len(frames), C, h, w) latents, and the (B, F, step size) predicted ego steps.
        """
        return self.generate(
            self.encode_past(observation.occupancy).movedim(-1, 2), observation, frames
        )

    @compilable
    def encode(self, occupancy: Tensor) -> Tensor:
        """Encode (B, T, X, Y, Z) labels into (B, T, h, w, C) latents."""
        return self.encoder(occupancy, self.embedding).movedim(2, -1)

    @compilable
    def generate(
        self, past: Tensor, observation: Observation, frames: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result of `compute_latents` from the (B, H, C, h, w) latents of the past."""
        history, grid = self.layout.history, self.layout.grid
        present, axes, steps = past[:, -1], self.axes(observation), None
        if self.pose_head is not None and (self.training or self.predicts_path):
            steps = self.pose_head(past, axes)
        if (future_poses := observation.present_from_future) is None:
            assert steps is not None
            future_poses, future_steps = axes.accumulate(steps), steps
        else:
            future_steps = axes.compute_future_steps(future_poses)

        # Where the future's cells are on the present map, and all frames' cells on the shared one.
        centres = grid.compute_cell_centres(present.shape[2], present.shape[3], present.device)
        sources = grid.to_unit(transform_map(future_poses, centres))
        poses = torch.cat([observation.present_from_past, future_poses], dim=1)
        cells = grid.to_unit(transform_map(axes.locate(poses), centres))

        # Progressive explicit-implicit generation.
        if self.warp is None:
            future = present[:, None].expand(-1, self.layout.future, -1, -1, -1)
        else:
            future = self.warp(present, sources)
        if self.convolutions is not None:
            future = self.convolutions(future)
        if self.modulation is not None:
            future = self.modulation(future, future_steps)
        if self.refinement is not None:
            future = self.refinement(future, present, sources)

        # Dual-path spatio-temporal context.
        sequence = join_frames(past, future)
        if self.position_codes is not None:
            sequence = self.position_codes(sequence)
        future_frames = [frame for frame in frames if frame >= history]
        paths = [_select_latents(future, [frame - history for frame in future_frames])]
        if self.spatial_context is not None:
            paths.append(self.spatial_context(sequence, cells, future_frames))
        if self.temporal_context is not None:
            paths.append(self.temporal_context(sequence, future_frames))
        future = torch.cat([fold_time(path) for path in paths], dim=1)
        if self.fusion is not None:
            future = self.fusion(future)
        if self.self_attention is not None:
            identity_cells = grid.to_unit(centres).expand(len(future), 1, -1, -1, -1)
            future = self.self_attention(future[:, None], future, identity_cells)[:, 0]

        past_latents = _select_latents(past, [frame for frame in frames if frame < history])
        return join_frames(past_latents, unfold_time(future, len(past))), steps

    @replayable
    def forecast(self, observation: Observation) -> Forecast:
        history, future = self.layout.history, self.layout.future
        separable = self.tuned and not self.decoder.mixes_frames
        first = history if separable and not self.reconstruct else 0
        latents, steps = self.compute_latents(observation, list(range(first, history + future)))
        labels, *probabilities = (
            self.map_frames(self.classify, latents) if separable else self.classify(latents)
        )
        return Forecast(
            future=labels[:, -future:],
            past=labels[:, :history] if self.reconstruct else None,
            present_from_future=None if steps is None else self.axes(observation).accumulate(steps),
            probabilities=probabilities[0][:, -future:] if probabilities else None,
        )

    @compilable
    def decode(self, latents: Tensor) -> Tensor:
        """Decode (B, T, C, h, w) latents into (B, T, Z·E, X, Y) maps."""
        return self.decoder(latents)

    @compilable
    def classify(self, latents: Tensor) -> tuple[Tensor, ...]:
        """Return the labels and, if `probabilities` is set, each voxel's occupancy probability."""
        maps = self.decode(latents)
        probabilities = [self.embedding.compute_occupancy(maps)] if self.probabilities else []
        return self.embedding.classify(maps), *probabilities

    def loss(self, observation: Observation, samples: list[OccupancySample]) -> dict[str, Tensor]:
        history, (past_count, future_count) = self.layout.history, self.supervised_frames
        sampled_frames = [
            torch.randperm(history)[:past_count],
            history + torch.randperm(self.layout.future)[:future_count],
        ]
        frames = sorted(torch.cat(sampled_frames).tolist())
        labels = select_frames(
            torch.stack([torch.cat([s.gt_past, s.gt_future]) for s in samples]), frames
        )
        latents, steps = self.compute_latents(observation, frames)
        features = self.embedding.unfold(self.decode(latents))
        losses = self.loss_occupancy(features, self.embedding.weight, labels)
        if steps is not None:
            axes = self.axes(observation)
            true_steps = axes.compute_future_steps(torch.stack([s.gt_poses for s in samples]))
            losses |= self.loss_trajectory(steps, true_steps, axes.accumulate)
        return losses

    def _check_stages(self) -> None:
        layout, (past_count, future_count) = self.layout, self.supervised_frames
        check_stride(self.encoder.stride, layout)
        if self.trajectory != "true" and not self.predicts_path:
            raise Occ4dError(
                "A predicted trajectory needs model.pose_head, and one that reads commands needs "
                "model.trajectory=command."
            )
        if self.pose_head is not None and self.pose_head.AXES is not self.axes:
            raise Occ4dError("ReleasePoseHead needs model.axes=world, and PoseHead model.axes=ego.")
        if self.pose_head is not None and self.loss_trajectory is None:
            raise Occ4dError("model.pose_head needs model.loss_trajectory. Keep or drop both.")
        if self.fusion is None and (self.spatial_context or self.temporal_context):
            raise Occ4dError("model.spatial_context and model.temporal_context need model.fusion.")
        if not (0 <= past_count <= layout.history and 1 <= future_count <= layout.future):
            raise Occ4dError(
                f"model.supervised_frames is {self.supervised_frames}. Use 0 to {layout.history} "
                f"history frames and 1 to {layout.future} future frames."
            )
        if self.decoder.mixes_frames and (past_count, future_count) != (
            layout.history,
            layout.future,
        ):
            raise Occ4dError("This decoder needs every frame. Set model.supervised_frames=None.")


def _select_latents(sequence: Tensor, frames: list[int]) -> Tensor:
    return select_frames(sequence.movedim(2, -1), frames).movedim(-1, 2)
