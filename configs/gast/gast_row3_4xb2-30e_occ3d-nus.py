# Ablation row 3: also no feature refinement (FR).
_base_ = ["./gast_row4_4xb2-30e_occ3d-nus.py"]
model = dict(refinement=None)
