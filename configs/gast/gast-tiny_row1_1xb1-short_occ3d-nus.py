# Ablation row 1: convolutions in place of the explicit geometric transformation (EGT).
_base_ = ["./gast-tiny_row2_1xb1-short_occ3d-nus.py"]
model = dict(warp=None, convolutions=dict(type="FrameConvolutions"))
