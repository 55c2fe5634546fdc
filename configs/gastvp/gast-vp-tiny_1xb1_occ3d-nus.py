# Every part of GAST-VP, narrow enough to train on the demo world on two CPU cores in minutes.
_base_ = ["./gast-vp_4xb2-30e_occ3d-nus.py"]

model = dict(
    channels=24,
    embedding_width=2,
    encoder=dict(blocks=0),
    context=dict(blocks=(1, 1)),
    motion=dict(hidden=64, context_dropout=0.3),
    ego_modes=dict(hidden=64),
    trust=dict(hidden=32, reads_context=False, per_class=1500, class_blind=True),
    supervised_frames=1,
)

train_dataloader = dict(
    batch_size=1, num_workers=0, persistent_workers=False, sampler=dict(endless=True)
)
val_dataloader = dict(num_workers=0, dataset=dict(window_stride=8))
test_dataloader = dict(num_workers=0)

optim_wrapper = dict(
    optimizer=dict(
        _delete_=True, type="MuonAdamW", lr=1e-2, matrix_lr_scale=1.0, weight_decay=0.05
    ),
    clip_grad=dict(max_norm=5.0),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1200, val_interval=600)
# With no `end`, the decay ends at `max_iters`.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=20, by_epoch=False),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=1)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=200))
log_processor = dict(by_epoch=False)
