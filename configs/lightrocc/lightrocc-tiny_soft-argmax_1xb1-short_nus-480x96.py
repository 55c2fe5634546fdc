# The lifting ablation's reference: lightrocc-tiny on a schedule of about ten minutes on one core.
_base_ = ["./lightrocc-tiny_1xb1_nus-480x96.py"]

train_cfg = dict(max_iters=1800)
val_cfg = val_dataloader = val_evaluator = None
default_hooks = dict(checkpoint=dict(save_best=None))
