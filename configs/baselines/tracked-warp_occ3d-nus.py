# `rigid-warp`, with the objects found in the voxels and moved at constant velocity.
_base_ = ["./rigid-warp_occ3d-nus.py"]
model = dict(type="TrackedWarp", movable=(2, 3, 4, 5, 6, 7, 9, 10))
