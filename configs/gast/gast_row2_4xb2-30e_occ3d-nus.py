# Ablation row 2: also no implicit feature modulation (IFM).
_base_ = ["./gast_row3_4xb2-30e_occ3d-nus.py"]
model = dict(modulation=None)
