# Zero-shot: test a checkpoint of gast on Occ3D-Waymo, at 2 Hz.
_base_ = ["./gast_4xb2-30e_occ3d-nus-to-waymo-10hz.py"]
test_dataloader = dict(dataset=dict(rate=2))
