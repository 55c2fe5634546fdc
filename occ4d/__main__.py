import sys

from occ4d.cli import main

if __name__ == "__main__":
    sys.exit(main())
