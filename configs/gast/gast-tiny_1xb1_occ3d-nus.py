# Every stage of GAST, narrow enough to train on the demo world on two CPU cores in minutes.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]

model = dict(
    channels=32,
    # One cell per voxel column: the schedule is too short to learn detail within larger cells.
    encoder=dict(_delete_=True, type="PatchEncoder", stride=1, blocks=0),
    pose_head=dict(hidden=32, heads=2),
    modulation=dict(gain=0.1),
    refinement=dict(heads=1, points=2, hidden=16, dropout=0.0),
    spatial_context=dict(scales=(0.125, 0.25, 0.5), width=16, dropout=0.0),  # 25², 50², 100²
    temporal_context=dict(width=8, layers=1),
    fusion=dict(dropout=0.0),
    self_attention=dict(heads=1, points=2, hidden=32, dropout=0.0),
    decoder=dict(type="PatchDecoder", blocks=0),
    loss_occupancy=dict(lovasz_bins=1024),
    supervised_frames=(1, 1),
)

# Loading takes a fortieth of a step, and a worker would take a core from the model.
train_dataloader = dict(
    batch_size=1,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(endless=True),
    dataset=dict(
        pipeline=[
            dict(type="LoadOccupancy"),
            dict(type="RandomMirror"),
            dict(type="PackOccupancyInputs"),
        ]
    ),
)
val_dataloader = dict(num_workers=0, dataset=dict(window_stride=8))
test_dataloader = dict(num_workers=0)

optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=1e-2, matrix_lr_scale=1.5),
    clip_grad=dict(max_norm=1.0),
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
