# OccWorld at the published size. Training starts from the first stage, whose weights stay frozen.
_base_ = ["./occworld_vae_8xb1-30e_occ3d-nus.py"]
model = dict(
    transformer=dict(type="WorldTransformer", widths=(128, 256, 512), time_depth=6, pose_depth=2),
    planner=dict(type="StepPlanner"),
    reconstruct=False,
)
load_from = "work_dirs/occworld_vae_8xb1-30e_occ3d-nus/epoch_30.pth"
