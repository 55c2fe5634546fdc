# Ablation: an MLP regresses the centre.
_base_ = ["./lightrocc-tiny_soft-argmax_1xb1-short_nus-480x96.py"]
model = dict(lifting=dict(_delete_=True, type="DirectRegression"))
