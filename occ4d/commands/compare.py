"""`occ4d compare`: paired differences between results, and where they come from."""

from argparse import Namespace

from occ4d.reporting.comparison import write_comparison


def run_command(args: Namespace) -> None:
    paths = [args.reference, *args.results]
    print(write_comparison(paths, args.out, args.protocol, args.worst, args.mixed_inputs))
