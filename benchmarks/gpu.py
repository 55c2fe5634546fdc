"""Run every GPU path within eight minutes and with no network, and write one report."""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from occ4d.fileio.files import atomic_path
from occ4d.ops import mmcv_op

ROOT = Path(__file__).parents[1]
TIMEOUT = 470  # seconds for all steps
MODELS = "gast", "gast-vp", "lightrocc", "lightrocc-704", "occworld"


@dataclass
class StepRunner:
    """Runs steps until a deadline, and keeps each one's log and row of the report."""

    directory: Path
    deadline: float
    rows: list[str]

    def run(self, name: str, *arguments: object, **variables: str) -> None:
        start, command = time.monotonic(), [sys.executable, "-m", *map(str, arguments)]
        with (self.directory / f"{name}.log").open("w+") as log:
            # `timeout` also stops the step's child processes.
            limit = ["timeout", "--kill-after=3", f"{max(1, self.deadline - start):.0f}"]
            status = subprocess.call(
                limit + command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log
            )
            log.seek(0)
            last_line = ["", *log.read().strip().splitlines()][-1].replace("|", " ")
        outcome = {0: "passed", 124: "FAILED: timeout"}.get(status, "FAILED")
        self.rows.append(
            f"| {name} | {outcome} | {time.monotonic() - start:.0f} | {last_line:.90} |"
        )
        print(self.rows[-1], flush=True)

    def run_tests(self, name: str, *arguments: object) -> None:
        options = "-q", "-p", "no:cacheprovider", "--tb=short"
        self.run(name, "pytest", *options, *arguments, OCC4D_TEST_GPU="1", OMP_NUM_THREADS="2")

    def test_mmcv(self, source_directory: Path | None) -> None:
        if mmcv_op.EXTENSION is None and source_directory is not None:
            variables = dict(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(source_directory.resolve()))
            self.run("mmcv-build", "occ4d.build_ops", **variables)
        self.run_tests("mmcv-tests", "tests/gpu/test_real_device.py", "-k", "mmcv")


def format_benchmark(name: str, path: Path) -> str:
    if not path.exists():
        return f"| {name} |" + " |" * 6
    result = json.loads(path.read_text())
    times = [result["ms"][key] for key in ("plain", "tuned", "stream")]
    times += [result["train_ms"][key] for key in ("plain", "tuned")]
    return f"| {name} | {' | '.join(f'{ms:.1f}' for ms in times)} | {result['agreement']:.2%} |"


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/gpu"), help="a directory")
    parser.add_argument(
        "--mmcv-source", type=Path, help="a directory with mmcv-2.1.0.tar.gz, to build missing ops"
    )
    args, start = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("no CUDA GPU is visible")
    (directory := args.out.resolve()).mkdir(parents=True, exist_ok=True)
    runner = StepRunner(directory, start + TIMEOUT, [])

    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(runner.test_mmcv, args.mmcv_source),
            pool.submit(runner.run, "doctor", "occ4d", "doctor"),
            pool.submit(runner.run_tests, "tests", "tests/gpu", "-k", "not mmcv", "-n", 6),
        ]
    for job in jobs:
        job.result()
    results = {name: directory / f"{name}.json" for name in MODELS}
    for name, path in results.items():  # one at a time, on an idle machine
        path.unlink(missing_ok=True)
        runner.run(
            name, "occ4d", "benchmark", name, "--train", "--amp", "--repeats", 30, "--out", path
        )

    lines = [
        f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n",
        f"The run took {time.monotonic() - start:.0f} s. Each step's log is beside this file.\n",
        "| Step | Outcome | Seconds | Last line |\n|---|---|---|---|",
        *runner.rows,
        "\n| ms | Plain | Tuned | Stream | Plain step | Tuned step | Agreement |\n"
        + "|---" * 7
        + "|",
        *(format_benchmark(name, path) for name, path in results.items()),
        f"\n```\n{(directory / 'doctor.log').read_text()}```\n",
    ]
    with atomic_path(directory / "report.md") as temporary_path:
        temporary_path.write_text("\n".join(lines))
    print(*lines, sep="\n")
    return any("FAILED" in row for row in runner.rows)


if __name__ == "__main__":
    sys.exit(main())
