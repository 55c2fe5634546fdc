# Ablation row 1: convolutions in place of the explicit geometric transformation (EGT).
_base_ = ["./gast_row2_4xb2-30e_occ3d-nus.py"]
model = dict(warp=None, convolutions=dict(type="FrameConvolutions"))
