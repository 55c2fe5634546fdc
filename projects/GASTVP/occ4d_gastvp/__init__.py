"""GAST-VP: forecasting from a voxel prior. Importing it registers its modules."""

import occ4d.plugin  # noqa: F401
from occ4d_gastvp import context, ego_modes, gastvp, object_modes, shift_motion, trust  # noqa: F401
