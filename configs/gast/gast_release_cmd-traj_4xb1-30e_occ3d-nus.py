# The authors' code in its predicted mode, which reads the driving commands.
_base_ = ["./gast_release_4xb1-30e_occ3d-nus.py"]
model = dict(trajectory="command")
