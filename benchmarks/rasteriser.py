"""Compare the windowed and the dense rasteriser's time and masks, on a 512 x 512 x 40 grid."""

import time
from argparse import ArgumentParser

import numpy as np
import torch
from mmengine.device import get_device
from tqdm import trange

from occ4d.datasets.labels.observed import FILE_GRID
from occ4d.geometry.poses import build_pose_matrix
from occ4d.ops.rasteriser import Gaussians, rasterise_dense, rasterise_masks

THRESHOLD = 0.75


def sample_vehicles(count: int, device: str) -> tuple[Gaussians, torch.Tensor]:
    """Sample mixtures of 48 tilted Gaussians: 80 % the size of a car, and the rest of a bus."""
    sizes = torch.tensor([[4.5, 1.9, 1.6]] * 4 + [[12.0, 2.9, 3.5]])[torch.arange(count) % 5]
    heading = build_pose_matrix(
        torch.zeros(count, 3), torch.randn(count, 4) * torch.tensor([1, 0, 0, 1])
    )
    means = ((torch.rand(count, 48, 3) - 0.5) * sizes[:, None]) @ heading[:, :3, :3].mT
    scales = torch.tensor([0.4, 0.4, 0.2]) + torch.rand(count, 48, 3) * torch.tensor(
        [0.6, 0.6, 0.4]
    )
    rotations = build_pose_matrix(means, torch.randn(count, 48, 4))[..., :3, :3]
    parts = means, scales, rotations, 0.5 + 0.5 * torch.rand(count, 48)
    centres = (torch.rand(count, 1, 3) - 0.5) * torch.tensor([100, 100, 2])
    return Gaussians(*(part.to(device) for part in parts)), centres.to(device)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=50)
    count = parser.parse_args().instances
    torch.manual_seed(0)
    shapes, centres = sample_vehicles(count, get_device())

    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        masks = rasterise_masks(shapes, centres, FILE_GRID, THRESHOLD, tuned=True)
        seconds.append(time.perf_counter() - start)
    windowed, translated = np.median(seconds[1:]), shapes.translate(centres)

    dense, differing = 0.0, 0
    for n in trange(count, desc="Dense"):
        start = time.perf_counter()
        voxels = (rasterise_dense(translated[n], FILE_GRID) > THRESHOLD).flatten().nonzero().cpu()
        dense += time.perf_counter() - start
        differing += len(np.setxor1d(voxels[:, 0], masks.get_voxels(n, 0)))
    print(
        f"{count} instances: windowed {1000 * windowed:.0f} ms, dense {dense:.1f} s, "
        f"{dense / windowed:.0f}x. {differing} of {len(masks.voxels):,} voxels differ."
    )


if __name__ == "__main__":
    main()
