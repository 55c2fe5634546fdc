"""The changelog's overrides, for the configs that describe another network than in 0.3.0."""

UPGRADE_OVERRIDES = {
    "gast-vp-tiny": {
        "model.motion._delete_": True,
        "model.motion.type": "ObjectMotion",
        "model.motion.hidden": 64,
        "model.trust.expected_iou": False,
        "model.trust.class_blind": False,
        "model.reads_disagreement": False,
    },
    "lightrocc-tiny": {
        "model.type": "SeededLighTROcc",
        "model.encoder.norm_groups": None,
        "model.shape_head.separate_mlps": False,
    },
}
