"""The six losses. Each is a mean over matches, and 0 with a gradient where there are none."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.instances import Masks
from occ4d.models.execution import Tunable
from occ4d.ops.gpu import upload
from occ4d.ops.masks import downsample_masks
from occ4d.ops.rasteriser import (
    Gaussians,
    compute_cell_losses,
    evaluate_cells,
    prepare_mixtures,
    sum_occupancy,
)
from occ4d.registry import MODELS
from occ4d_lightrocc.targets import MIN_ATTENTION_MASS, Queries, Targets

WEIGHTS = dict(confidence=1.0, centre=0.3, depth=1.0, attention=1.0, occupancy=1.0, trajectory=1.0)
FOCAL_WEIGHT, FOCAL_ALPHA = 0.1, 0.25  # the focal exponent is 2
TVERSKY_WEIGHT, TVERSKY_FALSE_POSITIVE = 0.5, 0.7
FLOOR = 1e-3  # lower occupancy counts as 0, so that the rasteriser can skip it


@MODELS.register_module()
class LighTROccCriterion(Tunable):
    """Scores one sample's queries against their matches.

    Args:
        weights: overrides of the paper's `WEIGHTS`.
        background_weight: the weight of unmatched queries in the confidence loss.
        occupancy_stride: voxels per cell of the grid on which shapes are compared.
        moving_step, moving_weight: true steps of at least `moving_step` metres have the weight
            `moving_weight`.
    """

    def __init__(
        self,
        grid: Grid,
        depth_range: tuple[float, float] | None,
        weights: Mapping[str, float] | None = None,
        background_weight: float = 0.05,
        occupancy_stride: Sequence[int] = (4, 4, 2),
        moving_step: float = 0.8,
        moving_weight: float = 5.0,
    ) -> None:
        super().__init__()
        self.grid, self.depth_range, self.stride = grid, depth_range, tuple(occupancy_stride)
        self.weights = WEIGHTS | dict(weights or {})
        self.background_weight = background_weight
        self.moving_step, self.moving_weight = moving_step, moving_weight
        if unknown := self.weights.keys() - WEIGHTS.keys():
            raise Occ4dError(f"There is no loss {min(unknown)!r}. Use {', '.join(WEIGHTS)}.")

    def forward(
        self,
        queries: Queries,
        shapes: Gaussians,
        steps: Tensor,
        targets: Targets,
        match: tuple[Tensor, Tensor],
    ) -> dict[str, Tensor]:
        """Return `loss_<name>` terms for (Q,) `shapes` and M matches' (M, F, 2) `steps`.

        `match` is on the host, where it also selects the masks.
        """
        query, target = (upload(indices, steps.device) for indices in match)
        history = queries.centres.shape[1]
        centres, truth, exists = (
            queries.centres[query],
            targets.centres[target],
            targets.exists[target],
        )
        attention, silhouettes = queries.attention[query], targets.silhouettes[target]
        mass = (attention * silhouettes).flatten(1).sum(1)
        terms = dict(
            confidence=self.compute_confidence_loss(queries.confidence_logits, query),
            centre=compute_weighted_mean(
                (centres - truth[:, :history]).abs().sum(-1), exists[:, :history]
            ),
            attention=compute_weighted_mean(
                -(mass + MIN_ATTENTION_MASS).log(), silhouettes.flatten(1).any(1)
            ),
            occupancy=self.compute_occupancy_loss(
                shapes[query].translate(centres), targets.masks.select(match[1].numpy())
            ),
            trajectory=self.compute_trajectory_loss(steps, *targets.get_future_steps(target)),
        )
        if queries.depth_logits is not None:
            by_camera = attention.detach().sum((-2, -1))
            terms["depth"] = self.compute_depth_loss(
                queries.depth_logits[query], by_camera, targets.depths[target]
            )
        return {f"loss_{name}": self.weights[name] * term for name, term in terms.items()}

    def compute_confidence_loss(self, logits: Tensor, matched: Tensor) -> Tensor:
        is_object = matched.new_zeros(len(logits)).index_fill_(0, matched, 1)
        return F.cross_entropy(logits, is_object, get_constant([self.background_weight, 1], logits))

    def compute_depth_loss(self, logits: Tensor, by_camera: Tensor, depths: Tensor) -> Tensor:
        """Return the depth bin loss, in the most attended camera that has the centre in range."""
        assert self.depth_range is not None
        (near, far), bins = self.depth_range, logits.shape[-1]
        usable = (depths >= near) & (depths < far)
        camera = by_camera.where(usable, -1).argmax(-1, keepdim=True)
        fraction = (depths.gather(1, camera)[:, 0].nan_to_num(near) - near) / (far - near)
        true_bin = (fraction * bins).long().clamp(0, bins - 1)
        return compute_weighted_mean(
            F.cross_entropy(logits, true_bin, reduction="none"), usable.any(-1)
        )

    def compute_trajectory_loss(self, steps: Tensor, truth: Tensor, known: Tensor) -> Tensor:
        weights = self.compute_step_weights(truth, known)
        return compute_weighted_mean((steps - truth).abs().sum(-1), weights)

    def compute_step_weights(self, truth: Tensor, known: Tensor) -> Tensor:
        """Return the (M, F) loss weights of (M, F, 2) true steps; 0 where not `known`."""
        return torch.where(truth.norm(dim=-1) >= self.moving_step, self.moving_weight, 1.0) * known

    def compute_occupancy_loss(self, mixtures: Gaussians, masks: Masks) -> Tensor:
        """Return focal and Tversky losses of M·H mixtures and (M, H) masks, pooled over frames."""
        labels, (count, history) = (
            downsample_masks(masks, self.grid, self.stride),
            masks.counts.shape,
        )
        shape, device = self.grid.get_coarse_shape(self.stride), mixtures.means.device
        cells, indices = math.prod(shape), labels.counts.ravel().nonzero()[0]
        mixture = np.arange(len(indices)).repeat(labels.counts.ravel()[indices])
        rows = mixture, indices[mixture] // history, *np.unravel_index(labels.voxels, shape)
        labelled, listed = upload(indices, device), upload(np.stack(rows), device)
        terms, windows = prepare_mixtures(mixtures[labelled], self.grid, FLOOR, self.stride)

        # The sums over the cells without a label are those over all cells, less the labelled ones.
        on_labels = compute_cell_losses(evaluate_cells(terms, listed[0], listed[2:]), FLOOR)
        missed = _compute_focal_loss(
            terms.new_zeros(())
        )  # the loss of a labelled cell where P is 0
        on_labels = torch.cat([on_labels, _compute_focal_loss(on_labels[:1]) - missed])
        hits, excess, gain = terms.new_zeros(3, count).index_add(1, listed[1], on_labels)
        sums = sum_occupancy(terms, windows, shape, FLOOR, self.tuned).T
        total, wrong = terms.new_zeros(2, count).index_add(1, labelled // history, sums)
        false, wrong = total - hits, wrong - excess
        sizes = np.stack([labels.counts, labels.counts > 0]).sum(-1)
        positives, frames = upload(sizes, device).to(terms)

        on_positives, on_negatives = missed + gain / positives, wrong / (frames * cells - positives)
        focal = (FOCAL_ALPHA * on_positives + (1 - FOCAL_ALPHA) * on_negatives) / 2
        errors = torch.lerp(positives - hits, false, TVERSKY_FALSE_POSITIVE)
        losses = FOCAL_WEIGHT * focal + TVERSKY_WEIGHT * errors / (hits + errors)
        return losses.sum() / max(1, count)


def _compute_focal_loss(probability: Tensor) -> Tensor:
    """Return the focal loss for the predicted `probability` of the correct class."""
    return -(1 - probability).square() * probability.clamp(min=FLOOR).log()


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean, or 0 with a gradient if all weights are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1)
