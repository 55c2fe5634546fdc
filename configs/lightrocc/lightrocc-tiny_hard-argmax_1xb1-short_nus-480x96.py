# Ablation: the attention's peak cell is lifted.
_base_ = ["./lightrocc-tiny_soft-argmax_1xb1-short_nus-480x96.py"]
model = dict(lifting=dict(argmax="hard"))
