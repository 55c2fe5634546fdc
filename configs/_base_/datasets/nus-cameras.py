# nuScenes, or the demo world: three observed and four future keyframes, with rotated box labels.
data_root = "data/nuscenes"

# The data layout for the model. It is validated against the data sets before a run.
layout = dict(
    grid=dict(shape=(512, 512, 40), voxel_size=0.2, origin=(-51.2, -51.2, -5.0)),
    num_classes=2,  # movable and free
    history=3,
    future=4,
    cameras=[
        *("CAM_FRONT_LEFT", "CAM_FRONT", "CAM_FRONT_RIGHT"),
        *("CAM_BACK_LEFT", "CAM_BACK", "CAM_BACK_RIGHT"),
    ],
)

train_dataloader = dict(
    batch_size=1,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="SeededSampler", shuffle=True),
    dataset=dict(
        type="NuScenesCameraDataset",
        split="train",
        history=layout["history"],
        future=layout["future"],
        cameras=layout["cameras"],
        labels=dict(
            source="boxes",
            filter="visible",
            classes=[
                *("bicycle", "bus", "car", "construction_vehicle"),
                *("motorcycle", "trailer", "truck"),
            ],
        ),
        pipeline=[
            dict(type="LoadImages", size=(1600, 896), extra_width=(-96, 176)),
            dict(type="LoadInstances"),
            dict(type="PackCameraInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="ContiguousSampler"),
    dataset=dict(
        train_dataloader["dataset"],
        split="val",
        test_mode=True,
        pipeline=[
            dict(type="LoadImages", size=(1600, 896)),
            dict(type="LoadInstances"),
            dict(type="PackCameraInputs"),
        ],
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="InstanceMetric")
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
