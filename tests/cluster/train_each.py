"""`tools/train.py` for several configs in turn, which saves starting Python for each."""

import sys

from occ4d.cli import main

if __name__ == "__main__":
    *configs, flag, launcher = sys.argv[1:]
    sys.exit(any(main(["train", config, flag, launcher]) for config in configs))
