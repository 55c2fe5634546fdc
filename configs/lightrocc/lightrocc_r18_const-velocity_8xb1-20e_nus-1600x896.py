# Each instance repeats its last observed step. Test it with a checkpoint of lightrocc.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
model = dict(motion="constant-velocity")
