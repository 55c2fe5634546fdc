# Ablation row 6: the full model.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
