"""Triton kernels. They are imported on first use, since only GPU installs have Triton.

`Value` annotates a pointer, a scalar, a block or a tuple of them: Triton rejects other names.
Kernels also compile with Triton 3.6, which comes with torch 2.11 and has no nested unpacking.
"""

import os

# Triton 3.9 fuses multiplications and additions, but warns unless that is requested.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
