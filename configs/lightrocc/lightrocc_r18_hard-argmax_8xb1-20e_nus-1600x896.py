# Ablation: the attention's peak cell is lifted.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
model = dict(lifting=dict(argmax="hard"))
