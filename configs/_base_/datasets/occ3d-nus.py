# Occ3D-nuScenes, or the demo world: 2 s of history and 3 s of future at 2 Hz.
data_root = "data/nuscenes"

# The data layout for the model. It is validated against the data sets before a run.
layout = dict(
    grid=dict(shape=(200, 200, 16), voxel_size=0.4, origin=(-40.0, -40.0, -1.0)),
    num_classes=18,
    history=4,
    future=6,
)

train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="SeededSampler", shuffle=True),
    dataset=dict(
        type="Occ3DDataset",
        split="train",
        history=layout["history"],
        future=layout["future"],
        pipeline=[dict(type="LoadOccupancy"), dict(type="PackOccupancyInputs")],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=1,
    sampler=dict(type="ContiguousSampler"),
    dataset=dict(train_dataloader["dataset"], split="val", test_mode=True),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="OccupancyMetric")
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
