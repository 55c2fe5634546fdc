"""Muon, for schedules of only a few thousand steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from occ4d.registry import OPTIMIZERS

MIN_SIDE = 16  # thinner matrices are embeddings and output heads, which Adam suits better


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024) for weight matrices, AdamW for the rest.

    PyTorch's Muon supports neither convolution kernels nor the other parameters, and iterates
    in bf16, which most CPUs only emulate.

    Args:
        matrix_lr_scale: the matrices' learning rate, as a multiple of `lr`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        matrix_lr_scale: float = 2.0,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.01,
    ) -> None:
        defaults = dict(
            lr=lr, matrix_lr_scale=matrix_lr_scale, betas=betas, weight_decay=weight_decay
        )
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state, lr = self.state[weight], group["lr"]
                if not state:
                    state.update(
                        step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight)
                    )
                state["step"] += 1
                state["mean"].lerp_(weight.grad, 1 - beta1)
                if weight.ndim > 1 and min(len(weight), weight[0].numel()) >= MIN_SIDE:
                    lr *= group["matrix_lr_scale"]
                    update = orthogonalise(weight.grad.lerp(state["mean"], beta1).flatten(1))
                    update = (
                        update.reshape(weight.shape) * max(1, len(update) / update.shape[1]) ** 0.5
                    )
                else:
                    state["square"].lerp_(weight.grad.square(), 1 - beta2)
                    denominator = (
                        (state["square"] / (1 - beta2 ** state["step"])).sqrt_().add_(1e-8)
                    )
                    update = state["mean"] / (1 - beta1 ** state["step"]) / denominator
                weight.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=lr)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push a matrix's singular values towards 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
