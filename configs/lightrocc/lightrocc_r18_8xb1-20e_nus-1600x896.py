# LighTROcc as published, on supplemented nuScenes-Occupancy.
_base_ = [
    "../_base_/models/lightrocc.py",
    "../_base_/datasets/nus-cameras.py",
    "../_base_/schedules/cosine-20e.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["occ4d.plugin", "occ4d_lightrocc"])
model = dict(layout=_base_.layout)

train_dataloader = dict(
    dataset=dict(labels=dict(source="occupancy", filter="observed", shapes="procedural"))
)
val_dataloader = test_dataloader = train_dataloader

default_hooks = dict(
    checkpoint=dict(save_best="lightrocc/AP"),
    sync_buffers=dict(type="SyncBuffersHook"),  # so that all ranks validate one model
    teacher_forcing=dict(type="TeacherForcingHook", chances=(1, 1, 1, 1, 0.9, 0.7, 0.5)),
)
