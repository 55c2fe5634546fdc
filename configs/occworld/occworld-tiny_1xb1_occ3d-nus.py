# Every part of OccWorld, narrow enough to train on the demo world on a CPU.
_base_ = ["./occworld-tiny_vae_1xb1_occ3d-nus.py"]
model = dict(
    transformer=dict(
        type="WorldTransformer",
        widths=(16, 16, 32),
        heads=2,
        time_depth=1,
        pose_depth=1,
        affine_norms=False,
        output_kernel=1,
        copy_logit=5.0,
    ),
    planner=dict(type="StepPlanner"),
    supervised_frames=1,
    crop_size=96,
    rarity_exponent=0.25,
    reconstruct=False,
)
load_from = "work_dirs/occworld-tiny_vae_1xb1_occ3d-nus/iter_1000.pth"
