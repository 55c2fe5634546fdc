"""GAST: geometry-aware spatio-temporal context modelling. Importing it registers its modules."""

import occ4d.plugin  # noqa: F401
from occ4d_gast import context, decoders, gast, generation, pose_head  # noqa: F401
