# GAST-VP. `encoder` with `context`, `motion` and `ego_modes` may be None.
model = dict(
    type="GASTVP",
    trajectory="true",
    movable=(2, 3, 4, 5, 6, 7, 9, 10),  # Occ3D's vehicles, cycles and pedestrians
    channels=96,
    embedding_width=4,
    encoder=dict(type="PatchEncoder", stride=4, blocks=2),
    context=dict(type="SceneContext", blocks=(4, 2), completion=True),
    motion=dict(type="ObjectModes", hidden=128, modes=5),
    ego_modes=dict(type="EgoModes", modes=6, hidden=128),
    trust=dict(type="TrustHead", hidden=48, per_class=4000, expected_iou=True),
    reads_disagreement=True,
    supervised_frames=2,
)
