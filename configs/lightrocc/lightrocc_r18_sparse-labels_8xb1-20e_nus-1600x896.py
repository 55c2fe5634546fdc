# Unmodified nuScenes-Occupancy, with no shapes added, and scored bbox-aware.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
train_dataloader = dict(dataset=dict(labels=dict(shapes=None)))
val_dataloader = test_dataloader = dict(dataset=dict(labels=dict(shapes=None, bbox_aware=True)))
