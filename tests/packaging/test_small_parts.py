import numpy as np
import torch

from occ4d.engine.muon import MuonAdamW
from occ4d.visualization.bev import render_top_view


def test_top_view_has_forward_up_left_left_and_the_highest_class():
    labels = np.full((3, 2, 4), 2, np.uint8)
    labels[2, 1, 0], labels[2, 1, 2] = 0, 1  # ahead and to the left: green above red
    view = render_top_view(labels, [(255, 0, 0), (0, 255, 0), (255, 255, 255)])
    assert view.shape == (3, 2, 3) and (view[0, 0] > 0).tolist() == [False, True, False]
    assert (view.reshape(-1, 3)[1:] == 255).all()


def test_muon_is_adamw_on_vectors():
    actual = torch.randn(40, requires_grad=True)
    expected = actual.detach().clone().requires_grad_()
    settings = dict(lr=0.1, betas=(0.9, 0.99), weight_decay=0.05)
    optimisers = MuonAdamW([actual], **settings), torch.optim.AdamW([expected], **settings)
    for _ in range(5):
        actual.grad = expected.grad = torch.randn(40)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(actual, expected)


def test_muon_moves_a_kernel_equally_in_all_of_the_gradients_directions():
    kernel = torch.zeros(16, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    kernel.grad = torch.randn(16, 4, 3, 3) * torch.logspace(0, -1, 16)[:, None, None, None]
    MuonAdamW([kernel], lr=1, matrix_lr_scale=1).step()
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    step = -left.T @ kernel.detach().flatten(1) @ right.T
    torch.testing.assert_close(step, torch.eye(16), atol=0.35, rtol=0)
