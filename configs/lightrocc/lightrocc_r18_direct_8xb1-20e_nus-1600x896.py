# Ablation: an MLP regresses the centre.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
model = dict(lifting=dict(_delete_=True, type="DirectRegression"))
