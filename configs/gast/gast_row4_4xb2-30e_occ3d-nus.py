# Ablation row 4: also no global spatial context aggregation (GSCA), so nothing to fuse.
_base_ = ["./gast_row5_4xb2-30e_occ3d-nus.py"]
model = dict(position_codes=None, spatial_context=None, fusion=None, self_attention=None)
