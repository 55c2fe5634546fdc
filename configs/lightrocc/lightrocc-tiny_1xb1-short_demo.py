# The config of `occ4d demo lightrocc`: lightrocc-tiny on a shortened schedule.
_base_ = ["./lightrocc-tiny_1xb1_nus-480x96.py"]

train_cfg = dict(max_iters=800)
val_cfg = val_dataloader = val_evaluator = None
test_dataloader = dict(dataset=dict(window_stride=3))
default_hooks = dict(checkpoint=dict(interval=100, save_best=None))

demo = dict(
    world=dict(seed=0, parts=["cameras"]),
    baselines=["static-boxes", "constant-velocity-boxes"],
    scene="demo-val-0001",
    frame=15,
)
