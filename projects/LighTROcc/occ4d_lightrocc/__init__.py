"""LighTROcc: forecasts each movable object's occupancy from six cameras."""

from occ4d_lightrocc import (  # noqa: F401
    backbones,
    criterion,
    decoder,
    extra_losses,
    heads,
    lifting,
    lightrocc,
    matcher,
    motion_metric,
    path_edits,
    rescoring,
    seeding,
    teacher_forcing,
    tokens,
    tracked,
)
