# GAST-VP (experimental). It is trained on horizons of up to 8 s, and is tested on the standard 3 s.
_base_ = [
    "../_base_/datasets/occ3d-nus.py",
    "../_base_/models/gast-vp.py",
    "../_base_/schedules/cosine-30e.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["occ4d.plugin", "occ4d_gastvp"])
model = dict(layout=_base_.layout)

train_dataloader = dict(
    dataset=dict(
        future=16,
        pad_edges=True,  # this also trains on a stream's first frames
        pipeline=[
            dict(type="RandomHorizons", frames=2, consecutive=6),
            dict(type="LoadOccupancy"),
            dict(type="RandomMirror"),
            dict(type="RandomTurn"),
            dict(type="RandomFrameRate"),
            dict(type="RandomPoseNoise"),
            dict(type="PackOccupancyInputs"),
        ],
    )
)
optim_wrapper = dict(clip_grad=dict(max_norm=5.0))
