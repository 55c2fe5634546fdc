# The present frame, moved by the true ego poses.
_base_ = ["./copy-last_occ3d-nus.py"]
model = dict(type="RigidWarp", trajectory="true")
