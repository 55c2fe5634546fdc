"""The same as `occ4d ablate`."""

import sys

from occ4d.cli import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
