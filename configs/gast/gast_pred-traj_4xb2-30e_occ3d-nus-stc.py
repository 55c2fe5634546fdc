# Camera-predicted history, and a trajectory predicted from only the past.
_base_ = ["./gast_4xb2-30e_occ3d-nus-stc.py"]
model = dict(trajectory="predicted")
