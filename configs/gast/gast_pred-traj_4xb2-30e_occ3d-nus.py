# The future trajectory is predicted from only the past.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(trajectory="predicted")
