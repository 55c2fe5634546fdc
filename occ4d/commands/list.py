"""`occ4d list`: print the shipped configs."""

from argparse import Namespace

from occ4d.configuration.catalogue import CONFIG_ROOT, list_shipped_configs


def run_command(args: Namespace) -> None:
    for name, path in list_shipped_configs().items():
        print(f"{name:<26}{path.relative_to(CONFIG_ROOT.parent)}")
