# Zero-shot: test a checkpoint of gast on Occ3D-Waymo, at 10 Hz.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
test_dataloader = dict(
    dataset=dict(type="Occ3DWaymoDataset", data_root="data/waymo", rate=10, pad_edges=True)
)
test_evaluator = dict(protocols=["strict", "gast", "i2world-padded"])
