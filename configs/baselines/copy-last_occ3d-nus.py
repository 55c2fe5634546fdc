# Every future frame is the present one.
_base_ = ["../_base_/datasets/occ3d-nus.py", "../_base_/default_runtime.py"]
model = dict(type="CopyLast", layout=_base_.layout)
train_dataloader = None
