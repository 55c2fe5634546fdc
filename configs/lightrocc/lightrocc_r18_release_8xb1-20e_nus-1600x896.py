# The fork's additions to the paper, which reach the published scores. Each has one key.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-1600x896.py"]
model = dict(
    extra_losses=dict(type="ExtraLosses", width=0.25),
    refinement=dict(type="PathRefinement"),
    static_mode=dict(type="StaticMode"),
    rescoring=dict(type="Rescoring", weights=(0.9, 0.4)),
    min_occupancy=0.85,
)
