"""Build rows from the user's files: merge seeds, disambiguate names and attach latencies."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from occ4d.reporting.leaderboard.rows import Key, Machine, Row, Score
from occ4d.reporting.schema import Benchmark, Result, Scores
from occ4d.reporting.settings import Setting, build_setting, get_headline_key

_MAX_DIFFERENCES = 3  # a longer list of settings is not useful as a name


def iter_measured_rows(results: Sequence[Result], benchmarks: Sequence[Benchmark]) -> Iterator[Row]:
    scored = [
        (result, build_setting(result, protocol))
        for result in results
        for protocol in result.scores
    ]
    contents: dict[Setting, set[str]] = defaultdict(set)
    for result, setting in scored:
        contents[setting] |= {result.data.describe_content()} - {""}
    results_by_name: dict[tuple[Setting, str], list[Result]] = defaultdict(list)
    for result, setting in scored:
        # Published rows and older results have no hashes, so only a conflict splits a table.
        if len(contents[setting]) > 1:
            setting = replace(setting, content=result.data.describe_content() or "unknown labels")
        results_by_name[setting, result.method].append(result)
    for (setting, _), named_results in results_by_name.items():
        models = _group_by_model(named_results, setting)
        for runs, variant in zip(
            models, _describe_variants([runs[0] for runs in models]), strict=True
        ):
            yield _build_row(runs, setting, variant, benchmarks)


def describe_unmatched_benchmarks(
    results: Sequence[Result], benchmarks: Sequence[Benchmark]
) -> list[str]:
    """Return a line for each benchmark that matches no result."""
    used = {
        benchmark.path for result in results for benchmark in _find_benchmarks(result, benchmarks)
    }
    return [
        f"{benchmark.method}: {benchmark.ms.tuned:.2f} ms on {_get_machine(benchmark)} "
        f"({benchmark.path})"
        for benchmark in benchmarks
        if benchmark.path not in used
    ]


def _group_by_model(results: Sequence[Result], setting: Setting) -> list[list[Result]]:
    models: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        identity: list[Any] = [result.get_experiment()]
        # These may not be seeds of one model, so merge only identical results.
        if not (result.model and result.checkpoint and setting.traceable):
            identity.append(sorted(result.scores[setting.protocol].get_metrics().items()))
        models[json.dumps(identity, sort_keys=True)].append(result)
    return list(models.values())


def _describe_variants(models: Sequence[Result]) -> list[str]:
    """Return the settings that distinguish models of one name, or else their file paths."""
    if len(models) == 1:
        return [""]
    experiments = [model.get_experiment() for model in models]
    keys = sorted(
        key for key in set().union(*experiments) if len({c.get(key) for c in experiments}) > 1
    )
    variants = [
        ", ".join(f"{key}={experiment.get(key)}" for key in keys) for experiment in experiments
    ]
    if len(keys) <= _MAX_DIFFERENCES and len(set(variants)) == len(models):
        return variants
    return [str(model.path) for model in models]


def _build_row(
    runs: Sequence[Result], setting: Setting, variant: str, benchmarks: Sequence[Benchmark]
) -> Row:
    seeds: dict[str | None, Result] = {}
    for run in runs:
        seeds.setdefault(run.checkpoint.sha256 if run.checkpoint else None, run)
    counted = [run.path for run in seeds.values()]
    repeats = ", ".join(str(run.path) for run in runs if run.path not in counted)
    suffix = f" (repeats left out: {repeats})" if repeats else ""
    times: dict[Machine, list[float]] = defaultdict(list)
    for benchmark in _find_benchmarks(runs[0], benchmarks):
        times[_get_machine(benchmark)].append(benchmark.ms.tuned)
    return Row(
        method=runs[0].method,
        setting=setting,
        metrics=_merge_seeds(
            [run.scores[setting.protocol] for run in seeds.values()], setting.protocol
        ),
        source=", ".join(map(str, counted)) + suffix,
        ms={machine: statistics.median(latencies) for machine, latencies in times.items()},
        tuned_on_val=runs[0].tuned_on_val,
        seeds=len(seeds),
        variant=variant,
    )


def _merge_seeds(seeds: Sequence[Scores], protocol: str) -> dict[Key, Score]:
    """Average the metrics that every seed has. An interval encloses those of all seeds."""
    seed_metrics, merged = [seed.get_metrics() for seed in seeds], {}
    for key in [key for key in seed_metrics[0] if all(key in metrics for metrics in seed_metrics)]:
        values, (metric, span) = [metrics[key] for metrics in seed_metrics], key
        ends = [end for seed in seeds for end in seed.interval.get(metric) or ()]
        has_interval = span == get_headline_key(protocol)[1] and len(ends) == 2 * len(seeds)
        merged[key] = Score(
            statistics.fmean(values),
            statistics.stdev(values) if len(seeds) > 1 else None,
            (min(ends), max(ends)) if has_interval else None,
        )
    return merged


def _find_benchmarks(result: Result, benchmarks: Sequence[Benchmark]) -> list[Benchmark]:
    """Return the benchmarks of `result`.

    They match by settings if both files have them, because `occ4d ablate` renames its methods.
    """
    matching = [
        benchmark
        for benchmark in benchmarks
        if (
            (benchmark.model, benchmark.images) == (result.model, result.images)
            if benchmark.model and result.model
            else benchmark.method == result.method
        )
    ]
    return [benchmark for benchmark in matching if benchmark.method == result.method] or matching


def _get_machine(benchmark: Benchmark) -> Machine:
    hardware = benchmark.hardware or f"unnamed {benchmark.device}"
    return Machine(
        hardware, benchmark.precision or "precision unknown", named=bool(benchmark.hardware)
    )
