# The baseline of GAST-VP's ablations: gast-vp-tiny for 600 steps.
_base_ = ["./gast-vp-tiny_1xb1_occ3d-nus.py"]
train_cfg = dict(max_iters=600)
val_cfg = val_dataloader = val_evaluator = None
default_hooks = dict(checkpoint=dict(save_best=None))
