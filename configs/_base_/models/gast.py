# GAST at the published size. A stage set to None is dropped.
model = dict(
    type="GAST",
    trajectory="true",
    channels=128,
    embedding_width=8,
    encoder=dict(type="BEVEncoder", widths=(64, 128, 256), blocks=2, attention=True),
    pose_head=dict(type="PoseHead", hidden=64, heads=8),
    warp=dict(type="GeometricWarp", sampling="bilinear", padding="zeros"),
    modulation=dict(type="MotionModulation"),
    refinement=dict(type="DeformableLayer", heads=4, points=8, hidden=512, dropout=0.1),
    position_codes=dict(type="PositionCodes"),
    spatial_context=dict(type="WorldPyramid", scales=(1, 2, 4), dropout=0.1),  # 50², 100², 200²
    temporal_context=dict(type="ConvGRU", layers=2),
    fusion=dict(type="ResBlock", dropout=0.1),
    self_attention=dict(type="DeformableLayer", heads=4, points=8, hidden=512, dropout=0.1),
    decoder=dict(type="FrameDecoder"),
    loss_occupancy=dict(
        type="OccupancyLoss",
        # The release's weights: ln(1 + 1 / class frequency), divided by the largest weight.
        class_weights=[
            *(0.767, 0.727, 1.000, 0.665, 0.469, 0.769, 0.965, 0.717, 0.910),
            *(0.658, 0.567, 0.300, 0.690, 0.426, 0.408, 0.274, 0.264, 0.095),
        ],
        lovasz_bins=4096,
    ),
    loss_trajectory=dict(type="TrajectoryLoss", translation_weight=0.01, rotation_weight=1.0),
)
