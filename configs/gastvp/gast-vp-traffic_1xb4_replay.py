# GAST-VP for a large set of real traffic, on one CPU core. Most of its time goes to the motion.
_base_ = ["./gast-vp-tiny_1xb1_occ3d-nus.py"]
model = dict(
    encoder=None,
    context=None,
    motion=dict(hidden=128, context_dropout=0.1),
    trust=dict(class_blind=False),
    supervised_windows=1,
)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        future=6,
        pad_edges=False,
        pipeline=[
            dict(type="LoadOccupancy"),
            dict(type="RandomMirror"),
            dict(type="PackOccupancyInputs"),
        ],
    ),
)
train_cfg = dict(max_iters=2000)
val_cfg = val_dataloader = val_evaluator = None  # the val scenes are scored once, at the end
default_hooks = dict(checkpoint=dict(save_best=None))
auto_scale_lr = dict(base_batch_size=4)
