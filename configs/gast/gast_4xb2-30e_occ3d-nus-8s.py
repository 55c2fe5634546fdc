# Eight seconds: trained and tested on 4 + 16 frames.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(layout=dict(future=16))
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(future=16))
default_hooks = dict(checkpoint=dict(save_best="strict-8s/mIoU"))
