"""OccWorld: tokenise the past, generate the future's tokens frame by frame, and decode them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.execution import compilable, in_full_precision
from occ4d.models.forecaster import OccupancyForecaster
from occ4d.models.published_weights import PublishedWeights
from occ4d.models.stages import build_stage, check_stride
from occ4d.registry import MODELS
from occ4d.structures import UNKNOWN_LABEL, Forecast, Observation, OccupancySample
from occ4d_occworld.published import load_release
from occ4d_occworld.transformer import Tokens


@MODELS.register_module()
class OccWorld(OccupancyForecaster):
    """Both training stages. Each part is the config of a registered module.

    Without a `transformer` and a `planner`, the model is the first stage: it trains the tokeniser,
    and forecasts the reconstructed present. With them, the tokeniser is frozen.

    Args:
        channels: the width of a latent cell and of a code vector.
        embedding_width: channels for each voxel of a column.
        supervised_frames: how many consecutive frames a training step scores, at a random time;
            all by default.
        crop_size: if set, a training step sees a random square of this many voxels a side. That
            needs a transformer without `affine_norms`.
        plan_weight: of the second stage's loss on the ego's steps.
        rarity_exponent: the second stage weighs a code by its count in the batch to the power of
            minus this.
        common: see `OccupancyForecaster`.
    """

    FOLLOWS_PATH = False
    CLASS_WEIGHTS = ("embedding.",)
    FREE_SETTINGS = frozenset(
        {"supervised_frames", "crop_size", "plan_weight", "rarity_exponent", "trajectory"}
    )

    def __init__(
        self,
        encoder: dict,
        quantiser: dict,
        decoder: dict,
        loss_occupancy: dict,
        transformer: dict | None = None,
        planner: dict | None = None,
        channels: int = 128,
        embedding_width: int = 8,
        supervised_frames: int | None = None,
        crop_size: int | None = None,
        plan_weight: float = 0.1,
        rarity_exponent: float = 0.0,
        trajectory: str = "predicted",
        **common: Any,
    ) -> None:
        super().__init__(trajectory=trajectory, **common)
        rows, columns, heights = self.layout.grid.shape
        widths = dict(column_channels=heights * embedding_width, channels=channels)
        self.embedding = ClassEmbedding(self.layout.num_classes, embedding_width)
        self.encoder = build_stage(encoder, **widths)
        stride = self.encoder.stride
        self.quantiser = build_stage(quantiser, channels=channels)
        self.decoder = build_stage(decoder, stride=stride, **widths)
        self.planner = build_stage(planner, channels=channels)
        self.transformer = build_stage(
            transformer,
            channels=channels,
            code_count=self.quantiser.codebook.num_embeddings,
            size=(rows // stride, columns // stride),
        )
        self.loss_occupancy = build_stage(loss_occupancy, layout=self.layout)
        self.supervised_frames, self.crop_size = supervised_frames, crop_size
        self.plan_weight, self.rarity_exponent = plan_weight, rarity_exponent
        self.tokeniser_parts = self.embedding, self.encoder, self.quantiser, self.decoder
        nn.ModuleList(self.tokeniser_parts).requires_grad_(self.transformer is None)
        self._check_stages()

    def get_input_names(self) -> set[str]:
        # The release's planner reads the commands beside the true step, and always trains on both.
        reads_future = self.planner is not None and (self.training or self.trajectory == "true")
        future_inputs = {"commands", "present_from_future"} if reads_future else set()
        return super().get_input_names() | future_inputs

    def load_published(self, weights: PublishedWeights) -> None:
        load_release(self, weights)

    @compilable
    def encode(self, occupancy: Tensor) -> Tensor:
        """Tokenise (B, T, X, Y, Z) labels into (B, T, h, w) codes."""
        return self.quantiser.encode(self.encoder(occupancy, self.embedding))

    @compilable
    def classify(self, codes: Tensor) -> tuple[Tensor, ...]:
        """Return the labels of (B, T, h, w) codes, and if requested the occupancy probabilities."""
        maps = self.decoder(self.quantiser.decode(codes))
        probabilities = [self.embedding.compute_occupancy(maps)] if self.probabilities else []
        return self.embedding.classify(maps), *probabilities

    def forecast(self, observation: Observation) -> Forecast:
        past, path = self.encode_past(observation.occupancy), None
        if self.transformer is None:
            codes = past[:, -1:]
        else:
            codes, steps = self.roll_out(past, *self.describe_motion(observation))
            path = self.planner.accumulate(steps[:, :-1])
        labels, *probabilities = (
            frames.expand(-1, self.layout.future, -1, -1, -1)
            for frames in self.map_frames(self.classify, codes)
        )
        return Forecast(
            future=labels,
            past=self.map_frames(self.classify, past)[0] if self.reconstruct else None,
            present_from_future=path,
            probabilities=probabilities[0] if probabilities else None,
        )

    @in_full_precision
    def describe_motion(self, observation: Observation) -> tuple[Tensor, Tensor]:
        return self.planner.describe_motion(observation, self.layout.future)

    def roll_out(self, past: Tensor, steps: Tensor, commands: Tensor) -> tuple[Tensor, Tensor]:
        """Generate the future, one frame at a time.

        Args:
            past: (B, H, h, w) codes.
            steps, commands: (B, H + F, 2) and (B, H + F). Only the history's steps are read.

        Returns:
            The (B, F, h, w) codes, and the (B, 1 + F, 2) steps from the present frame on.
        """
        history = self.layout.history
        codes, steps = past, steps[:, :history]
        memories: list[Tokens] = []
        for frame in range(history, history + self.layout.future):
            # The plain path passes all frames through again, as the release does.
            start = frame - 1 if self.tuned and memories else 0
            tokens = self.embed(codes[:, start:], steps[:, start:], commands[:, start:frame])
            new_memories = self.transformer.compute_memories(tokens, start)
            if start:
                new_memories = [a.join(b, 1) for a, b in zip(memories, new_memories, strict=True)]
            memories = new_memories
            count = 1 if self.tuned else frame
            outputs = self.transformer(tokens.get_last(count), memories, codes[:, -count:])
            logits, features = outputs.get_last(1)
            codes = torch.cat([codes, logits.argmax(-1)], dim=1)
            steps = torch.cat(
                [steps, self.planner.decode(features, commands[:, frame, None])], dim=1
            )
        return codes[:, history:], steps[:, history - 1 :]

    def embed(self, codes: Tensor, steps: Tensor, commands: Tensor) -> Tokens:
        return Tokens(self.quantiser.codebook(codes), self.planner.encode(steps, commands))

    def loss(self, observation: Observation, samples: list[OccupancySample]) -> dict[str, Tensor]:
        history = self.layout.history
        labels = torch.stack([torch.cat([s.gt_past, s.gt_future]) for s in samples])
        inputs = torch.cat(
            [observation.occupancy, labels[:, history:].clamp(max=self.layout.free)], 1
        )
        for axis in (2, 3) if self.crop_size else ():
            size = min(self.crop_size or 0, labels.shape[axis])
            start = int(torch.randint(labels.shape[axis] - size + 1, ()))
            inputs, labels = inputs.narrow(axis, start, size), labels.narrow(axis, start, size)
        # A generated frame needs a predecessor, and the last supervised one is in the future.
        frame_count, is_generated = labels.shape[1], self.transformer is not None
        count = min(self.supervised_frames or frame_count, frame_count - is_generated)
        earliest_end = max(count, history) + 1 if is_generated else count
        end = int(torch.randint(earliest_end, frame_count + 1, ()))
        supervised = slice(end - count, end)
        if is_generated:
            return self._compute_generation_loss(
                observation, inputs[:, :end], labels[:, supervised]
            )
        return self._compute_tokeniser_loss(inputs[:, supervised], labels[:, supervised])

    def _compute_tokeniser_loss(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        latents, code_loss = self.quantiser(self.encoder(inputs, self.embedding))
        features = self.embedding.unfold(self.decoder(latents))
        losses = self.loss_occupancy(features, self.embedding.weight, labels)
        return losses | dict(loss_codes=code_loss)

    def _compute_generation_loss(
        self, observation: Observation, inputs: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Predict the last frames of `inputs`, which `labels` cover, from the true ones before."""
        end, count = inputs.shape[1], labels.shape[1]
        with torch.no_grad():
            codes = self.encode(inputs)
        steps, commands = (part[:, :end] for part in self.describe_motion(observation))
        tokens = self.embed(codes[:, :-1], steps[:, :-1], commands[:, :-1])
        logits, features = self.transformer(
            tokens.get_last(count),
            self.transformer.compute_memories(tokens),
            codes[:, -count - 1 : -1],
        )
        # A cell counts in proportion to its known voxels.
        is_known = (labels != UNKNOWN_LABEL).float().mean(-1)
        weights, targets = F.avg_pool2d(is_known, self.encoder.stride), codes[:, -count:]
        counts = weights.new_zeros(logits.shape[-1]).index_add_(
            0, targets.flatten(), weights.flatten()
        )
        weights = (weights * counts.clamp(min=1)[targets] ** -self.rarity_exponent).flatten()
        entropy = F.cross_entropy(
            logits.flatten(0, -2).float(), targets.flatten(), reduction="none"
        )
        errors = self.planner.decode(features, commands[:, -count:]) - steps[:, -count:]
        # The step after the window's last frame is extrapolated, not true.
        has_true_step = (
            torch.arange(end - count, end, device=errors.device) + 1
            < self.layout.history + self.layout.future
        )
        return dict(
            loss_ce=(weights * entropy).sum() / weights.sum().clamp(min=1e-6),
            loss_plan=self.plan_weight * (errors.norm(dim=-1) * has_true_step).mean(),
        )

    def _check_stages(self) -> None:
        check_stride(stride := self.encoder.stride, self.layout)
        if (self.transformer is None) != (self.planner is None):
            raise Occ4dError("model.transformer and model.planner go together. Keep or drop both.")
        if (self.crop_size or 0) % stride:
            raise Occ4dError(
                f"model.crop_size must be a multiple of the encoder's stride, {stride}."
            )
        frame_count = self.layout.history + self.layout.future - 1
        if self.transformer is not None and frame_count > self.transformer.max_frames:
            raise Occ4dError(
                f"The roll-out reads {frame_count} frames. Raise model.transformer.max_frames."
            )
