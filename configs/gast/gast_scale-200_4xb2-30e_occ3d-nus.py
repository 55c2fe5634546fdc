# Ablation: the world pyramid has one level, of 200 x 200 cells.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(spatial_context=dict(scales=(4,)))
