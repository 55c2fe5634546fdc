# LighTROcc's schedule, for a total batch of 8.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=3e-4, weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys={"encoder.backbone": dict(lr_mult=0.1)}),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1 / 3, end=4000, by_epoch=False),
    dict(type="CosineAnnealingLR", eta_min_ratio=1e-3, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=20, val_interval=1)
auto_scale_lr = dict(enable=False, base_batch_size=8)
