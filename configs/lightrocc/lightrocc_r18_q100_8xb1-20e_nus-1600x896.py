# Ablation: 100 queries.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
model = dict(decoder=dict(queries=100))
