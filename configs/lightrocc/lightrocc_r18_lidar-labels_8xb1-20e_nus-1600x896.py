# For a root with only nuScenes: LiDAR points along each track replace nuScenes-Occupancy.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
train_dataloader = dict(dataset=dict(labels=dict(source="lidar")))
val_dataloader = test_dataloader = train_dataloader
