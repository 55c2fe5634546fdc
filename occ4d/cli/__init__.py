"""The `occ4d` command."""

import pickle
import re
import sys
import traceback
from collections.abc import Sequence
from itertools import pairwise

from occ4d.cli.parser import build_parser
from occ4d.errors import DESKTOP_LIBRARIES, NO_LIBGL, Occ4dError
from occ4d.startup import import_without_collection

_ARGUMENT_ERRORS = (AssertionError, KeyError, TypeError, ValueError)
# Mistakes that surface in other libraries: the error's type and text, and what to say instead.
_TRANSLATIONS = (
    (
        TypeError,
        r"__init__\(\) got an unexpected keyword argument ('\w+')",
        "The config sets {0}, which its module does not take. Check the spelling.",
    ),
    (
        KeyError,
        r"([\w.]+) is not in the [\w: ]+ registry",
        "The config names the type {0}, which is not registered. Check it and custom_imports.",
    ),
    (
        (pickle.PicklingError, AttributeError, TypeError),
        r"((?:Can't|cannot) (?:pickle|get local) .*)",
        "{0}. Loader workers receive their data set by pickle: make that object picklable, or "
        "set the loader's num_workers=0.",
    ),
    (
        TypeError,
        r"(\w+)\.__init__\(\) missing \d+ required \S+ arguments?: (.+)",
        "The config gives {0} no {1}. Set it.",
    ),
    (
        KeyError,
        r"Excepted key in \[(.{0,200}).*\], but got key (\S+)",
        "The scheduler's monitor is {1}, which validation does not report. Use one of {0}.",
    ),
    (
        ValueError,
        r"(\w+_dataloader, \w+, and \w+) should be either all None",
        "The config sets only some of {0} to None. Set all three to None, or none.",
    ),
    (ImportError, DESKTOP_LIBRARIES, NO_LIBGL),
    (ImportError, r"mmcv\._ext", "The config needs mmcv's compiled ops. Run `make ops`."),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error that users can fix takes one line."""
    try:
        args = build_parser().parse_args(arguments)
        # Only the chosen command is imported, so that --help does not wait for PyTorch.
        import_without_collection(f"occ4d.commands.{args.command}").run_command(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"occ4d: error: {message}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str | None:
    if isinstance(error, Occ4dError | OSError):
        return str(error)
    for kind, pattern, message in _TRANSLATIONS:
        if isinstance(error, kind) and (match := re.search(pattern, str(error))):
            return message.format(*match.groups())
    return _explain_rejected_arguments(error)


def _explain_rejected_arguments(error: Exception) -> str | None:
    """Explain a failed argument check in a constructor of mmengine or PyTorch."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for builder, constructor in reversed(list(pairwise(frames))):
        if builder.f_globals.get("__name__") != "mmengine.registry.build_functions":
            continue
        is_library_error = all(
            frame.f_globals.get("__name__", "").startswith(("mmengine.", "torch."))
            for frame in frames[frames.index(constructor) :]
        )
        if is_library_error and isinstance(error, _ARGUMENT_ERRORS):
            reason = " ".join(str(error).split()).rstrip(".") or "an assertion failed"
            type_name = builder.f_locals["cfg"].get("type")
            return f"{type_name} rejects its settings: {reason:.250}. Correct them in the config."
        break
    return None
