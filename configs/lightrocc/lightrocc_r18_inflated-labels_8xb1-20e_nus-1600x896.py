# Cam4DOcc's inflated labels: the axis-aligned hulls of all vehicles and people.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]

classes = _base_.train_dataloader.dataset.labels.classes
classes = [*classes, "pedestrian", "other_pedestrian", "other_vehicle"]
train_dataloader = dict(
    dataset=dict(labels=dict(source="inflated", filter="cam4docc", classes=classes, shapes=None))
)
val_dataloader = test_dataloader = train_dataloader
del classes
