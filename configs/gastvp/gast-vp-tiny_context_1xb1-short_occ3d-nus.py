# Ablation: the trust head reads the bird's-eye map, as at full size.
_base_ = ["./gast-vp-tiny_1xb1-short_occ3d-nus.py"]
model = dict(trust=dict(reads_context=True))
