"""Scoring of candidates from their evidence, and conversion of the scores to labels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.models.execution import Tunable
from occ4d.models.layers import Conv, build_linear
from occ4d.ops import cpu
from occ4d.ops.splatting import Splat
from occ4d.registry import MODELS
from occ4d.structures import Layout
from occ4d.structures.raster_map import MAP_VALUES
from occ4d_gastvp import candidate_kernels
from occ4d_gastvp.prior import MATCH, SOURCES, TRAVEL, WARPED, Candidates

PRIOR_LOGIT = 2.0  # positive for the rigid warp's voxels, negative for all others
CACHED_ROWS = 8192  # candidates whose features fit a CPU's cache
MIN_THRESHOLD = 0.15
# Moving objects also drive in from outside, which lowers their IoU below what candidates predict.
MOVING_THRESHOLD_FACTOR = 0.75
MARGIN_LEVELS = 4096  # per multiple of its threshold, at which a voxel's candidates compete
MOMENTUM = 0.01  # of the running IoUs


def to_flat_index(voxels: Tensor, grid: Grid) -> Tensor:
    return (voxels[:, 0] * grid.shape[1] + voxels[:, 1]) * grid.shape[2] + voxels[:, 2]


def compute_view(distance_outside: Tensor) -> Tensor:
    """Convert (..., H) distances outside the history's grids to (..., H + 1) features."""
    beyond_present = (distance_outside[..., -1:].clamp(min=0) / 4).asinh()
    return torch.cat([distance_outside.clamp(-1, 1), beyond_present], dim=-1)


@MODELS.register_module()
class TrustHead(Tunable):
    """Scores all candidates with one MLP. Untrained, it reproduces the rigid warp.

    Args:
        channels: the number of context channels, or 0 without a context.
        code_size: the size of the horizon code.
        reads_context: use the context as well as the local evidence. With little data, this
            overfits.
        min_probability: if set, every class's threshold, instead of the IoU-optimal one.
        expected_iou: take each frame's thresholds from the IoU that its probabilities predict,
            apart for moving objects, instead of from the training data's IoU.
        class_blind: tell only movable classes from static ones, for little or synthetic data.
        per_class: how many candidates of each class a training frame samples.
    """

    overlaps: Tensor

    def __init__(
        self,
        layout: Layout,
        channels: int,
        code_size: int,
        movable: Sequence[int],
        reads_map: bool = False,
        hidden: int = 32,
        reads_context: bool = True,
        min_probability: float | None = None,
        per_class: int = 1500,
        expected_iou: bool = False,
        class_blind: bool = False,
    ) -> None:
        super().__init__()
        self.layout, self.per_class, self.min_probability = layout, per_class, min_probability
        self.expected_iou, labels = expected_iou, range(layout.num_classes)
        self.class_rows = [int(label in movable) if class_blind else label for label in labels]
        self.warped, width = layout.history + WARPED, layout.history + len(SOURCES)
        self.read_evidence = build_linear(2 * width + 6 + 2 * layout.history + 1, hidden, 2.0)
        self.read_code = build_linear(code_size, hidden)
        self.read_context = Conv(channels, hidden, kernel=1) if channels and reads_context else None
        self.by_class = nn.Parameter(0.1 * torch.randn(layout.num_classes, 1, hidden))
        self.by_height = nn.Parameter(torch.zeros(layout.grid.shape[2], hidden))
        map_rows = len(MAP_VALUES) * layout.num_classes
        self.by_map_value = nn.Parameter(torch.zeros(map_rows, hidden)) if reads_map else None
        self.mlp = nn.Sequential(
            nn.ReLU(True), build_linear(hidden, hidden), nn.ReLU(True), build_linear(hidden, 1, 0.0)
        )
        self.prior_weight = nn.Parameter(torch.ones(()))
        # Each class's running intersection and union. Checkpoints have a second, unused row.
        self.register_buffer("overlaps", torch.ones(2, 2, layout.num_classes))

    def forward(self, candidates: Candidates) -> Tensor:
        """Return the (M,) logits of the candidates."""
        outlook, sums = candidates.outlook, candidates.evidence.sums
        tables = (
            compute_view(outlook.distance_outside).contiguous(),
            self.compute_class_terms(outlook.codes),
            self.compute_context_terms(outlook.context),
        )
        if self.tuned and cpu.supports(sums) and not torch.is_grad_enabled():
            starts = range(0, len(sums) + 1, CACHED_ROWS)
            parts = (candidates.select(slice(start, start + CACHED_ROWS)) for start in starts)
            view, class_terms, context_terms = tables
            if context_terms is None:
                context_terms = class_terms.new_zeros(1, 1, 1, class_terms.shape[-1])
            tables = view, (class_terms + self.read_evidence.bias).float(), context_terms[0].float()
            logits = torch.cat(
                [self._score(part, self._read_fused(part, *tables)) for part in parts]
            )
        else:
            logits = self._score(candidates, self._read(candidates, *tables))
        return PRIOR_LOGIT * self.prior_weight * (2 * sums[:, self.warped] - 1) + logits

    def _read(
        self,
        candidates: Candidates,
        view: Tensor,
        class_terms: Tensor,
        context_terms: Tensor | None,
    ) -> Tensor:
        """Return the first layer's (M, hidden) outputs."""
        voxels, classes, sums, other_sums, neighbour_sums = candidates.evidence
        (x, y, z), (rows, columns, heights) = voxels.unbind(1), self.layout.grid.shape
        view = view.flatten(0, 1).index_select(0, x * columns + y)
        evidence = sums, other_sums, neighbour_sums / 3, candidates.nearby, view
        hidden = self.read_evidence(torch.cat(evidence, dim=1))
        hidden += class_terms.flatten(0, 1).index_select(0, classes * heights + z)
        if context_terms is not None:
            stride = rows // context_terms.shape[1]
            cells = x // stride * context_terms.shape[2] + y // stride
            hidden += context_terms.flatten(0, 2).index_select(0, cells)
        return hidden

    def _read_fused(self, candidates: Candidates, *tables: Tensor) -> Tensor:
        weight, count = self.read_evidence.weight, len(candidates.nearby)
        features, hidden = (weight.new_empty(count, size) for size in weight.shape[::-1])
        candidate_kernels.gather_inputs(
            *candidates.evidence, candidates.nearby, *tables, features, hidden
        )
        return hidden.addmm_(features, weight.T)

    def _score(self, candidates: Candidates, hidden: Tensor) -> Tensor:
        (voxels, classes, *_), map_values = candidates.evidence, candidates.outlook.map_values
        if self.by_map_value is not None and map_values is not None:
            rows = map_values[voxels[:, 0], voxels[:, 1]] * self.layout.num_classes + classes
            hidden += self.by_map_value.index_select(0, rows)
        return self.mlp(hidden)[:, 0].float()

    def compute_class_terms(self, codes: Tensor) -> Tensor:
        """Return the (..., classes, Z, hidden) terms of the first layer, for (..., size) codes."""
        coded = self.read_code(codes)[..., None, None, :]
        by_class = self.by_class.index_select(0, get_constant(self.class_rows, codes, torch.int64))
        return (by_class + self.by_height + coded).to(coded.dtype)

    def compute_context_terms(self, maps: Tensor | None) -> Tensor | None:
        """Return the (F or 1, h, w, hidden) terms of the first layer, for ([F,] C, h, w) maps."""
        if self.read_context is None or maps is None:
            return None
        return self.read_context(maps.reshape(-1, *maps.shape[-3:])).movedim(1, -1).contiguous()

    def loss(self, candidates: Candidates, truth: Tensor) -> Tensor:
        """Return the cross-entropy on a sample that favours rare classes, and stays calibrated."""
        classes = self.layout.num_classes
        labels = truth.flatten()[to_flat_index(candidates.evidence.voxels, self.layout.grid)]
        counts = candidates.evidence.classes[labels < classes].bincount(minlength=classes)
        sampling_rates = (self.per_class / counts).clamp(max=1)
        random_values = torch.rand(len(labels), device=truth.device)
        is_sampled = (random_values < sampling_rates[candidates.evidence.classes]) & (
            labels < classes
        )
        sampled = candidates.select(rows := is_sampled.nonzero()[:, 0])
        logits, sampled_classes = self(sampled), sampled.evidence.classes
        is_correct = labels[rows] == sampled_classes

        if self.training and not self.expected_iou:
            chosen = (
                logits.detach().sigmoid() > self._get_running_thresholds()[sampled_classes]
            ) / sampling_rates[sampled_classes]
            hits, wrong = (
                chosen.new_zeros(classes).index_add_(0, sampled_classes, chosen * mask)
                for mask in (is_correct, ~is_correct)
            )
            union = truth.flatten().bincount(minlength=classes)[:classes] + wrong
            self.overlaps[0].lerp_(torch.stack([hits, union]), MOMENTUM)
        errors = F.binary_cross_entropy_with_logits(logits, is_correct.float(), reduction="sum")
        return errors / (self.per_class * math.sqrt(classes))

    def compute_thresholds(self, pairs: Splat, probabilities: Tensor) -> Tensor:
        """Return the (M,) thresholds of one frame's candidates."""
        sources = pairs.sums[:, self.layout.history :]
        groups = 2 * pairs.classes + (sources[:, TRAVEL] > sources[:, MATCH])

        def sum_groups(thresholds: Tensor) -> Tensor:
            is_chosen = probabilities > thresholds.index_select(0, groups)
            terms = torch.stack([probabilities * is_chosen, probabilities + is_chosen])
            return (
                terms.new_zeros(2, thresholds.shape[0])
                .scatter_add(1, groups.expand(2, -1), terms)
                .T
            )

        return self.compute_group_thresholds(sum_groups).index_select(0, groups)

    def compute_group_thresholds(self, sum_groups: Callable[[Tensor], Tensor]) -> Tensor:
        """Return (..., 2 · classes) thresholds, for each class's standing and moving candidates.

        A voxel raises the IoU J if its p exceeds J / (1 + J).

        Args:
            sum_groups: maps thresholds to the (..., 2 · classes, 2) expected intersections, and
                sums of the true and the forecast sizes.
        """
        classes = self.layout.num_classes
        if not (self.expected_iou or self.min_probability):
            return self._get_running_thresholds()[:, None].expand(-1, 2).flatten()
        thresholds = self.overlaps.new_full((2 * classes,), self.min_probability or 0.3)
        if self.min_probability:
            return thresholds
        for _ in range(2):
            hits, sizes = sum_groups(thresholds).unbind(-1)
            thresholds = (hits / sizes.clamp(min=1)).clamp(min=MIN_THRESHOLD)
        return thresholds * get_constant((1, MOVING_THRESHOLD_FACTOR) * classes, thresholds)

    def _get_running_thresholds(self) -> Tensor:
        hits, union = self.overlaps[0] + 1
        return (hits / (hits + union)).clamp(min=MIN_THRESHOLD)

    def decide(self, pairs: Splat, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return (X, Y, Z) labels, and each voxel's probability of being occupied."""
        grid = self.layout.grid
        flat = to_flat_index(pairs.voxels, grid)
        margin = probabilities / self.compute_thresholds(pairs, probabilities)
        # The lowest byte holds the class, so that the maximum preserves it; 0 is free.
        levels = (MARGIN_LEVELS * margin).clamp(max=2**22).int()
        keys = (256 * levels + pairs.classes.int() + 1) * (margin > 1)
        best = keys.new_zeros(math.prod(grid.shape)).scatter_reduce(0, flat, keys, "amax")
        labels = ((best - 1) & 255).clamp(max=self.layout.free).to(torch.uint8)
        total = (
            probabilities.new_zeros(math.prod(grid.shape))
            .scatter_add(0, flat, probabilities)
            .clamp(max=1)
        )
        return labels.view(grid.shape), total.view(grid.shape)
