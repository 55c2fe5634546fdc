# Ablation row 3: also no feature refinement (FR).
_base_ = ["./gast-tiny_row4_1xb1-short_occ3d-nus.py"]
model = dict(refinement=None)
