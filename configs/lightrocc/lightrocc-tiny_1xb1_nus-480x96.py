# A narrow LighTROcc that trains on the demo world on two CPU cores. It needs only nuScenes.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]

model = dict(
    type="TrackedLighTROcc",
    channels=64,
    encoder=dict(
        backbone=dict(_delete_=True, type="PatchNet", widths=(24, 48, 80, 96), blocks=(0, 1, 1, 1)),
        width=32,
        stride=8,
    ),
    decoder=dict(queries=48, heads=2, hidden=128, pooling=(2, 1)),
    shape_head=dict(gaussians=8),
    trajectory_head=dict(step_unit=3.0),
    criterion=dict(moving_weight=1.0),
    min_occupancy=0.5,
)

labels = dict(source="boxes", filter="visible", shapes=None)
# A band around the horizon, which is where vehicles are.
band = dict(type="LoadImages", size=(480, 96), bottom=0.28)
steps = [dict(type="LoadInstances"), dict(type="PackCameraInputs")]
train_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    sampler=dict(endless=True),
    dataset=dict(
        labels=labels,
        pipeline=[dict(band, extra_width=(-16, 32)), *steps],
    ),
)
test_dataloader = dict(num_workers=0, dataset=dict(labels=labels, pipeline=[band, *steps]))
val_dataloader = dict(test_dataloader, dataset=dict(test_dataloader["dataset"], window_stride=6))
del labels, band, steps

optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    optimizer=dict(type="MuonAdamW", lr=8e-3),
    clip_grad=dict(max_norm=20.0),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=7500, val_interval=2500)
# With no `end`, the decay ends at `max_iters`.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=40, by_epoch=False),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=1)
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=500), teacher_forcing=dict(interval=100)
)
log_processor = dict(by_epoch=False)
