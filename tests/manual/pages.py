"""The manual's fenced blocks, and a runner that executes them in the working directory.

Bash blocks go through a real bash. Its `occ4d` sends the arguments to this process, which has
imported everything already; so does the `python` of tools/dist_*.sh, as the only rank.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.visualization import Visualizer

from occ4d.cli import main
from occ4d.configuration.resolver import resolve_config

CHECKOUT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(CHECKOUT))
    for pattern in ("README.md", "docs/**/*.md", "projects/*/README.md")
    for path in sorted(CHECKOUT.glob(pattern))
]
# Blocks that install or benchmark: (page, prefix of the block) -> the command that runs it.
EXTERNAL_BLOCKS = {
    ("README.md", "make demo"): "make demo test docs",
    ("README.md", "occ4d convert-weights"): "tests/manual/test_published_weights.py",
    ("docs/how-to/published-weights.md", "occ4d convert"): "tests/manual/test_published_weights.py",
    ("docs/how-to/install.md", "make install"): "make install",
    ("docs/how-to/install.md", "python -c"): "benchmarks/install.sh",
    ("docs/how-to/install.md", "make ops"): "make test-ops",
    ("docs/reference/execution.md", "python benchmarks/gpu.py"): "benchmarks/gpu.py",
    ("docs/results.md", "python benchmarks/api.py"): "benchmarks/api.py",
    ("docs/results.md", "python benchmarks/queries.py"): "benchmarks/queries.py",
    ("docs/results.md", "python benchmarks/pose_head.py"): "benchmarks/pose_head.py",
}

_FENCE = re.compile(r"^ *(```+|~~~+)(.*)\n((?s:.*?))^ *\1$", re.MULTILINE)
_COMMAND = re.compile(r"(\w+=\S+ )*(occ4d|tools/dist_\w+\.sh|source|export) ")
_SHIM = """#!/usr/bin/env bash
printf '%s\\0' "$PYTHONPATH" "${0##*/}" "$@" >&"$REQUEST_FD"
echo >&"$REQUEST_FD"
read -r status <&"$STATUS_FD"
exit "${status:-1}"
"""


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    @property
    def external_keys(self):
        """Its keys in `EXTERNAL_BLOCKS`."""
        return [k for k in EXTERNAL_BLOCKS if k[0] == self.page and self.text.startswith(k[1])]

    @property
    def kind(self):
        """How it is run, or None if it can't be."""
        if self.external_keys:
            return "external"
        if self.language.startswith("{"):
            return "directive"  # of Sphinx, which `make docs` runs
        if self.language == "bash":
            lines = self.text.replace("\\\n", "").splitlines()
            commands = [line for line in lines if line and not line.startswith("#")]
            return "bash" if all(map(_COMMAND.match, commands)) else None
        if self.language == "python":
            if re.match(r"# \w+\.py\n", self.text):
                return "file"
            keys = r"^(_base_|visualizer|custom_hooks|\w+_evaluator) = "
            return "config" if re.search(keys, self.text, re.MULTILINE) else "script"
        if not self.language and re.search(r"^(\S+/\s|<\w+>/)", self.text, re.MULTILINE):
            return "listing"  # of a directory, with nothing to run
        return "json" if self.language == "json" else None

    @property
    def is_runnable(self):
        return self.kind not in ("external", "directive", "listing")


def read_blocks(page):
    text = (CHECKOUT / page).read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[2], dedent(match[3]))
        for match in _FENCE.finditer(text)
    ]


class PageRunner:
    """Runs the blocks of a page in the working directory, unchanged."""

    def __init__(self):
        self.namespace = {"__name__": "__main__"}

    def run_page(self, page):
        for block in read_blocks(page):
            print(f"\n{page}:{block.line}: {block.kind}")
            if block.is_runnable:
                getattr(self, f"run_{block.kind}")(block)

    def run_json(self, block):
        json.loads(block.text)

    def run_file(self, block):
        Path(block.text.split()[1]).write_text(block.text)

    def run_script(self, block):
        code = compile("\n" * block.line + block.text, CHECKOUT / block.page, "exec")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path.cwd())
            exec(code, self.namespace)

    def run_config(self, block):
        """Resolve it beside GAST's configs. One without a base inherits from gast-tiny."""
        shutil.copytree(CHECKOUT / "configs", "configs", dirs_exist_ok=True)
        base = "" if "_base_" in block.text else '_base_ = ["./gast-tiny_1xb1_occ3d-nus.py"]\n'
        path = Path(f"configs/gast/line_{block.line}.py")
        path.write_text(base + block.text)
        resolve_config(path)
        return path

    def run_bash(self, block):
        shims = Path(".shims").resolve()
        shims.mkdir(exist_ok=True)
        for name in "occ4d", "python":
            (shims / name).write_text(_SHIM)
            (shims / name).chmod(0o755)
        (request_reader, request_writer), (status_reader, status_writer) = os.pipe(), os.pipe()
        environment = os.environ | dict(
            PATH=f"{shims}:{os.environ['PATH']}",
            PYTHONPATH="",
            REQUEST_FD=str(request_writer),
            STATUS_FD=str(status_reader),
        )
        command, child_fds = ["bash", "-ec", block.text], (request_writer, status_reader)
        with (
            subprocess.Popen(command, env=environment, pass_fds=child_fds) as shell,
            os.fdopen(request_reader) as requests,
            os.fdopen(status_writer, "w") as statuses,
        ):
            for fd in child_fds:
                os.close(fd)
            for line in requests:
                print(self.handle_request(*line.split("\0")[:-1]), file=statuses, flush=True)
        assert shell.returncode == 0, f"{block.page}:{block.line} failed:\n{block.text}"

    def handle_request(self, python_path, program, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            directories = [str(Path(entry).resolve()) for entry in python_path.split(":") if entry]
            patch.setattr(sys, "path", [*directories, *sys.path])
            if program == "python":
                assert arguments[:2] == ("-m", "torch.distributed.run")
                script, *rest = arguments[[a.endswith(".py") for a in arguments].index(True) :]
                arguments = Path(script).resolve(strict=True).stem, *rest
                for name, value in dict(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0").items():
                    patch.setenv(name, value)
                store = torch.distributed.HashStore()
                torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            return self.run_occ4d(*arguments)

    def run_occ4d(self, *arguments):
        try:
            return main(arguments)
        finally:  # the cleanup that a process exit would do
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            for manager in (MMLogger, MessageHub, Visualizer):
                manager._instance_dict.clear()
