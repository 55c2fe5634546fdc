# A narrow tokeniser that trains on the demo world on a CPU in minutes.
_base_ = ["./occworld_vae_8xb1-30e_occ3d-nus.py"]

model = dict(
    layout=dict(history=4),  # as the other models, so that every protocol applies
    channels=16,
    # One code per voxel column: the schedule is too short to learn detail within larger cells.
    encoder=dict(_delete_=True, type="PatchEncoder", stride=1, blocks=0),
    quantiser=dict(code_count=1024, commitment_weight=0.25, max_idle_steps=50),
    decoder=dict(_delete_=True, type="PatchDecoder", blocks=0),
    loss_occupancy=dict(entropy_weight=1.0, lovasz_bins=1024),
    supervised_frames=1,
)

train_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    sampler=dict(endless=True),
    dataset=dict(
        history=4,
        pipeline=[
            dict(type="LoadOccupancy"),
            dict(type="RandomMirror"),
            dict(type="PackOccupancyInputs"),
        ],
    ),
)
val_dataloader = dict(num_workers=0, dataset=dict(history=4, window_stride=8))
test_dataloader = dict(num_workers=0, dataset=dict(history=4))

optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=1e-2, matrix_lr_scale=1.5),
    clip_grad=dict(max_norm=1.0),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1000, val_interval=1000)
# With no `end`, the decay ends at `max_iters`.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=20, by_epoch=False),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=1)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=250, save_best="strict/mIoU"))
log_processor = dict(by_epoch=False)
