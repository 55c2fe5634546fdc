"""`occ4d labels`: measure a camera config's instance labels."""

from argparse import Namespace

from occ4d.apis.loading import build_windows
from occ4d.commands.options import resolve_command_config, select_options
from occ4d.configuration.accessors import get_test_task
from occ4d.datasets.checks.labels import check_labels, format_label_table
from occ4d.errors import Occ4dError
from occ4d.fileio.files import write_json
from occ4d.fileio.outputs import LABEL_REPORT, check_output_file
from occ4d.tasks import INSTANCES


def run_command(args: Namespace) -> None:
    if args.out:
        check_output_file(args.out, LABEL_REPORT)
    config = resolve_command_config(args)
    if get_test_task(config) is not INSTANCES:
        raise Occ4dError(f"{args.config} has no instance labels. Name a config such as lightrocc.")
    report = check_labels(build_windows(config, pipeline=[], **select_options(args, "split")))
    print(format_label_table(report))
    if args.out:
        write_json(args.out, report)
