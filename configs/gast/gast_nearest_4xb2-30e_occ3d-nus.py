# The warp takes the nearest cell, as the release's does.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(warp=dict(sampling="nearest"))
