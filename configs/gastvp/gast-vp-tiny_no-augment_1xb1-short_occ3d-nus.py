# Ablation: no mirroring, turning or change of frame rate.
_base_ = ["./gast-vp-tiny_1xb1-short_occ3d-nus.py"]
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="RandomHorizons", consecutive=6),
            dict(type="LoadOccupancy"),
            dict(type="PackOccupancyInputs"),
        ]
    )
)
