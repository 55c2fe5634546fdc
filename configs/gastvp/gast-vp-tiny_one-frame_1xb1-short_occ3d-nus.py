# Ablation: only the present frame, which shows no motion.
_base_ = ["./gast-vp-tiny_1xb1-short_occ3d-nus.py"]
model = dict(layout=dict(history=1))
train_dataloader = test_dataloader = dict(dataset=dict(history=1))
