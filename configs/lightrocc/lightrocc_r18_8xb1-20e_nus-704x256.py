# LighTROcc at the lower of its two published resolutions.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]

steps = [dict(type="LoadInstances"), dict(type="PackCameraInputs")]
train_dataloader = dict(
    dataset=dict(
        pipeline=[dict(type="LoadImages", size=(704, 256), extra_width=(-96, 176)), *steps]
    )
)
val_dataloader = dict(dataset=dict(pipeline=[dict(type="LoadImages", size=(704, 256)), *steps]))
test_dataloader = val_dataloader
del steps
