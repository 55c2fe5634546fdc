# Ablation: objects stay where they are.
_base_ = ["./gast-vp-tiny_1xb1-short_occ3d-nus.py"]
model = dict(motion=None)
