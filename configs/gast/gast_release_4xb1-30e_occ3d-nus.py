# The authors' network exactly, given the true trajectory. `occ4d convert-weights` reads their file.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(
    axes="world",
    pose_head=dict(type="ReleasePoseHead", commands=True),
    warp=dict(sampling="nearest", padding="border", align_corners=True),
    refinement=dict(nested_skip=True, clamp_references=True),
    position_codes=dict(column_first=True),
    spatial_context=dict(centred_reads=False),
    self_attention=dict(nested_skip=True),
)
train_dataloader = dict(batch_size=1)
auto_scale_lr = dict(base_batch_size=4)
