# Ablation: no loss on the reconstruction of the history.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(supervised_frames=(0, 6))
