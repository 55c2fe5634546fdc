# gast-vp-traffic with raster maps.
_base_ = ["./gast-vp-traffic_1xb4_replay.py"]
model = dict(reads_map=True)
load = [dict(type="LoadOccupancy"), dict(type="LoadMap")]
pack = dict(type="PackOccupancyInputs")
train_dataloader = dict(dataset=dict(pipeline=[*load, dict(type="RandomMirror"), pack]))
test_dataloader = dict(dataset=dict(pipeline=[*load, pack]))
del load, pack
