# GAST at the published size, given the true future trajectory.
_base_ = [
    "../_base_/datasets/occ3d-nus.py",
    "../_base_/models/gast.py",
    "../_base_/schedules/cosine-30e.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["occ4d.plugin", "occ4d_gast"])
model = dict(layout=_base_.layout)
