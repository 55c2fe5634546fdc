"""`occ4d leaderboard`: rank results beside the published scores."""

from argparse import Namespace

from occ4d.reporting.leaderboard import write_leaderboard


def run_command(args: Namespace) -> None:
    print(write_leaderboard(args.results, args.out, published=not args.no_published))
