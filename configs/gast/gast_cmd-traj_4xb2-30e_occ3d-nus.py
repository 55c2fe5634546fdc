# The future trajectory is predicted, given each future frame's driving command.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(trajectory="command")
