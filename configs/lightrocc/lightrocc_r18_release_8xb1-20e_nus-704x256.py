# lightrocc-release at the lower resolution, for which the fork has other weights.
_base_ = ["./lightrocc_r18_8xb1-20e_nus-704x256.py"]
model = dict(
    extra_losses=dict(type="ExtraLosses", width=0.0),
    refinement=dict(type="PathRefinement"),
    static_mode=dict(type="StaticMode"),
    rescoring=dict(type="Rescoring", weights=(0.7, 0.5)),
    min_occupancy=0.85,
)
