# The config of `occ4d demo`: gast-tiny on a shortened schedule.
_base_ = ["./gast-tiny_1xb1_occ3d-nus.py"]

train_cfg = dict(max_iters=200)
val_cfg = val_dataloader = val_evaluator = None
test_dataloader = dict(dataset=dict(window_stride=3))
default_hooks = dict(checkpoint=dict(interval=50, save_best=None))

demo = dict(
    world=dict(seed=0, parts=["occ3d"]),
    baselines=["copy-last", "rigid-warp"],
    scene="demo-val-0002",
    frame=15,
)
