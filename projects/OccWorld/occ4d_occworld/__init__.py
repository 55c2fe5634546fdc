"""OccWorld: an autoregressive world model on scene tokens. Importing it registers its modules."""

import occ4d.plugin  # noqa: F401
from occ4d_occworld import decoder, occworld, planner, quantiser, transformer  # noqa: F401
