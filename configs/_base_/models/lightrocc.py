# LighTROcc at the published size.
model = dict(
    type="LighTROcc",
    channels=128,
    encoder=dict(
        type="ImageEncoder",
        backbone=dict(type="TimmResNet", name="resnet18", pretrained="tv_in1k"),
        width=128,
        stride=16,
        norm_groups=16,
    ),
    embedding=dict(type="TokenEmbedding"),
    decoder=dict(type="QueryDecoder", queries=200, heads=4, hidden=256, pooling=(4, 2, 1)),
    lifting=dict(type="ForwardLifting", argmax="soft", bins=64, depth_range=(2.0, 58.0)),
    confidence_head=dict(type="ConfidenceHead"),
    shape_head=dict(type="GaussianHead", gaussians=48, separate_mlps=True),
    trajectory_head=dict(type="TrajectoryHead"),
    matcher=dict(type="HungarianMatcher", centre=10.0, attention=0.3, confidence=0.2),
    criterion=dict(type="LighTROccCriterion"),
    motion="learned",
    min_confidence=0.9,
    max_instances=50,
    min_occupancy=0.75,
)
