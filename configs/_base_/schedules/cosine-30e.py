# GAST's schedule, for a total batch of 8: a cosine to zero, with one epoch of warm-up.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01, amsgrad=True, fused=True),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=0.0, convert_to_iter_based=True),  # ends at max_epochs
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=30, val_interval=1)
auto_scale_lr = dict(enable=False, base_batch_size=8)
