"""The same as `occ4d train`."""

import sys

from occ4d.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
