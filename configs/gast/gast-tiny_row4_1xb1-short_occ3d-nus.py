# Ablation row 4: also no global spatial context aggregation (GSCA), so nothing to fuse.
_base_ = ["./gast-tiny_row5_1xb1-short_occ3d-nus.py"]
model = dict(position_codes=None, spatial_context=None, fusion=None, self_attention=None)
