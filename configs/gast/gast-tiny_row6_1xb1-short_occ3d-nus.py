# Ablation row 6, the full gast-tiny, on a schedule of about ten minutes on one core.
_base_ = ["./gast-tiny_1xb1_occ3d-nus.py"]

train_cfg = dict(max_iters=600)
val_cfg = val_dataloader = val_evaluator = None
default_hooks = dict(checkpoint=dict(save_best=None))
