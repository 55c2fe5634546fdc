# Ablation row 2: also no implicit feature modulation (IFM).
_base_ = ["./gast-tiny_row3_1xb1-short_occ3d-nus.py"]
model = dict(modulation=None)
