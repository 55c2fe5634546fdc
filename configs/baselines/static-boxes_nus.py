# The true boxes of the present frame stand still. Scored on rotated box labels.
_base_ = ["../_base_/datasets/nus-cameras.py", "../_base_/default_runtime.py"]
model = dict(type="StaticBoxes", layout=_base_.layout)

train_dataloader = None
test_dataloader = dict(
    num_workers=1,
    dataset=dict(
        pipeline=[dict(type="LoadBoxes"), dict(type="LoadInstances"), dict(type="PackCameraInputs")]
    ),
)
val_dataloader = test_dataloader
