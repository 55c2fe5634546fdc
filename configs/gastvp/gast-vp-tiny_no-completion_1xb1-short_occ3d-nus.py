# Ablation: no bird's-eye network, so new space gets only the border of the present frame.
_base_ = ["./gast-vp-tiny_1xb1-short_occ3d-nus.py"]
model = dict(encoder=None, context=None)
