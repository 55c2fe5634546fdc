# OccWorld's first stage at the published size: the tokeniser. Validation scores its reconstruction.
_base_ = [
    "../_base_/datasets/occ3d-nus.py",
    "../_base_/schedules/cosine-30e.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["occ4d.plugin", "occ4d_occworld"])

model = dict(
    type="OccWorld",
    layout=dict(_base_.layout, history=5),
    trajectory="predicted",
    channels=128,
    embedding_width=8,
    encoder=dict(type="BEVEncoder", widths=(64, 128, 256), blocks=2, attention=True),
    quantiser=dict(type="VectorQuantiser", code_count=512, max_idle_steps=200),
    decoder=dict(type="BEVDecoder", widths=(64, 128, 256), blocks=2),
    loss_occupancy=dict(type="OccupancyLoss", entropy_weight=10.0, lovasz_bins=4096),
    reconstruct=True,
)

train_dataloader = dict(batch_size=1, dataset=dict(history=5))
val_dataloader = dict(dataset=dict(history=5))
test_dataloader = val_dataloader
optim_wrapper = dict(optimizer=dict(amsgrad=False), clip_grad=dict(max_norm=35.0))
default_hooks = dict(checkpoint=dict(save_best="i2world/mIoU"))  # `strict` has 4 history frames
