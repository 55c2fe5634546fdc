# The decoder of the paper's text, in place of the release's.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(decoder=dict(type="VolumeDecoder", width=64, blocks=2))
