"""mmengine's hooks and schedulers in runs that are interrupted, copied or extended."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook

from occ4d import Inferencer
from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.launch import build_runner
from occ4d.engine.saving import find_last_checkpoint
from occ4d.errors import Occ4dError
from tests.engine.test_resilience import assert_same_end
from tests.support.fast_training import build_config, read_hyperparameters, run_training
from tests.support.upgrades import UPGRADE_OVERRIDES

pytestmark = pytest.mark.usefixtures("quick_runner")
both_loops = pytest.mark.parametrize("by_epoch", [False, True], ids=["iterations", "epochs"])
PLATEAU = dict(type="ReduceOnPlateauLR", monitor="peak", rule="greater", patience=0, factor=0.5)
EARLY_STOPPING = dict(type="EarlyStoppingHook", monitor="peak", rule="greater", patience=2)
EMA = dict(type="EMAHook", momentum=0.25)


@pytest.fixture
def run(config, root):
    return partial(run_training, config, root)


@pytest.fixture
def interrupt(run):
    def run_until_sigterm(work_dir, iterations, *hooks, at, validating=False, **options):
        terminate = dict(type="Terminate", at=at, validating=validating)
        with pytest.raises(SystemExit, match="143"):
            run(work_dir, iterations, *hooks, terminate, **options)

    return run_until_sigterm


def list_checkpoints(directory):
    return sorted(path.name for path in Path(directory).glob("*.pth"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@both_loops
def test_chained_schedulers_resume_as_in_an_uninterrupted_run(by_epoch, run, interrupt):
    """Each type of scheduler is here. Those without an `end` follow the length of the run."""
    per_step = dict(by_epoch=by_epoch)
    schedulers = [
        dict(type="LinearLR", start_factor=0.1, end=4, by_epoch=False),
        dict(
            type="CosineRestartLR", periods=[2, 9], restart_weights=[1, 0.5], eta_min=0, **per_step
        ),
        dict(type="MultiStepLR", milestones=[2, 10], gamma=0.7, **per_step),
        dict(type="ExponentialLR", gamma=0.9, convert_to_iter_based=True),
        dict(type="StepMomentum", step_size=2, gamma=0.99, **per_step),
        dict(type="ConstantMomentum", factor=0.9, end=2, **per_step),
        dict(type="CosineAnnealingMomentum", T_max=20, eta_min=0.5, by_epoch=False),
        dict(type="PolyParamScheduler", param_name="weight_decay", end=20, by_epoch=False),
        PLATEAU | dict(min_value=0.01),
        PLATEAU | dict(type="ReduceOnPlateauMomentum"),
    ]
    options = dict(by_epoch=by_epoch, param_scheduler=schedulers)
    options["optim_wrapper__paramwise_cfg"] = dict(custom_keys=dict(norm=dict(lr_mult=0.5)))
    run("expected", 15, **options)
    interrupt("actual", 9, at=4, **options)
    run("actual", 9, **options)
    interrupt("actual", 15, at=12, validating=True, **options)
    run("actual", 15, **options)
    assert read_hyperparameters("actual") == read_hyperparameters("expected")
    assert_same_end("expected", "actual")


def test_a_longer_run_keeps_the_plateau_state_and_counts_each_validation_once(run):
    for iterations in 9, 9, 13:
        run("run", iterations, param_scheduler=[PLATEAU])
    rates = [values[0] for values in read_hyperparameters("run")]
    assert rates == [0.1] * 9 + [0.05] * 3 + [0.025]


def test_one_cycle_is_loadable_and_follows_a_longer_run(run, interrupt):
    options = dict(param_scheduler=[dict(type="OneCycleLR", eta_max=0.2, by_epoch=False)])
    interrupt("run", 8, at=4, **options)
    interrupt("run", 8, at=5, **options)
    run("run", 12, **options)
    expected = []
    for total_steps, steps in (8, slice(5)), (12, slice(5, None)):
        optimiser = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
        scheduler, rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.2, total_steps), []
        for _ in range(total_steps):
            rates += scheduler.get_last_lr()
            optimiser.step()
            scheduler.step()
        expected += rates[steps]
    assert [values[0] for values in read_hyperparameters("run")] == pytest.approx(expected)


def test_a_resumed_run_follows_the_configs_rate_even_without_stored_schedulers(run, interrupt):
    options = dict(param_scheduler=[dict(type="StepLR", step_size=2, gamma=0.5, by_epoch=False)])
    interrupt("run", 6, at=3, checkpoint__save_param_scheduler=False, **options)
    Path("run/last_checkpoint").write_text("run/iter_3.pth")
    interrupt("run", 6, at=5, **options)
    run("run", 6, optim_wrapper__optimizer__lr=1.0, **options)
    rates = [values[0] for values in read_hyperparameters("run")]
    assert rates == [0.1, 0.1, 0.05, 0.05, 0.025, 0.25]


def test_a_run_from_the_saved_config_scales_the_rate_equally(run):
    options = dict(auto_scale_lr__enable=True, optim_wrapper__accumulative_counts=2)
    saved_config = run("first", 2, **options).cfg
    saved_config.work_dir = "second"
    train(saved_config)
    rates = [read_hyperparameters(work_dir)[0][0] for work_dir in ("first", "second")]
    assert rates == pytest.approx([0.1 * 2 / 8] * 2)


def test_a_scheduler_by_epoch_in_a_loop_by_iteration(run):
    cosine = dict(type="CosineAnnealingLR", convert_to_iter_based=True)
    run("run", 8, param_scheduler=[cosine])
    assert read_hyperparameters("run")[4][0] == pytest.approx(0.05)  # half of 0.1, at half time
    with pytest.raises(Occ4dError, match=r"StepLR counts epochs.* by_epoch=False"):
        run("other", 8, param_scheduler=[dict(type="StepLR", step_size=2)])


@both_loops
def test_early_stopping_saves_and_continues_its_count_after_a_resume(by_epoch, run, interrupt):
    options = dict(by_epoch=by_epoch, checkpoint__interval=100, checkpoint__save_best=None)
    interrupt("run", 30, EARLY_STOPPING, at=10, **options)
    for iterations in 30, 60:  # `peak` is best at 6, and no better at 9 and 12
        assert run("run", iterations, EARLY_STOPPING, **options).iter == 12
        assert list_checkpoints("run") == ["epoch_4.pth" if by_epoch else "iter_12.pth"]
    assert run("run", 30, EARLY_STOPPING | dict(patience=3), **options).iter == 15


def test_a_test_needs_no_training_data_for_its_hooks(config, root, run):
    hooks = EARLY_STOPPING, dict(type="ProfilerHook"), dict(type="EmptyCacheHook")
    run("run", 3)
    test_config = build_config(config, root, "run", 3, *hooks)
    test_config.train_dataloader.dataset.data_root = "missing"
    assert evaluate(test_config, "run/iter_3.pth")["scores"]


def test_ema_resumes_after_sigterm_in_a_validation(run, interrupt):
    hooks = EMA, dict(type="SyncBuffersHook")
    run("expected", 9, *hooks)
    interrupt("actual", 6, *hooks, at=3, validating=True)
    run("actual", 9, *hooks)
    assert_same_end("expected", "actual")


def test_the_averaged_weights_are_deployed_and_the_optimised_ones_resumed(config, root, run):
    weights = []

    class RecordWeights(Hook):
        def after_train_iter(self, runner, **_):
            weights.append(runner.model.embedding.weight.detach().clone())

    ema_config = build_config(config, root, "ema", 3, EMA)
    runner = build_runner(ema_config)
    runner.register_hook(RecordWeights())
    runner.train()
    expected = weights[0].lerp(weights[1], 0.25).lerp(weights[2], 0.25)
    for name in list_checkpoints("ema"):
        torch.testing.assert_close(Inferencer(f"ema/{name}").model.embedding.weight, expected)
    scores = [
        evaluate(test_config, "ema/iter_3.pth")["scores"]
        for test_config in (ema_config, build_config(config, root, "ema", 3))
    ]
    assert scores[0] == scores[1]
    run("ema", 6)  # without the hook
    run("plain", 6)
    assert_same_end("plain", "ema")


def test_the_profiler_stops_after_a_resume_and_overwrites_nothing(run):
    profiler = dict(type="ProfilerHook", by_epoch=False, json_trace_path="trace.json")
    run("run", 3, profiler)
    first_trace = Path("trace.json").read_bytes()
    runner = run("run", 6, profiler)
    assert Path("trace.json").read_bytes() == first_trace
    events = json.loads(Path(runner.log_dir, "rank0_trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::embedding" for event in events) == 1


@pytest.mark.parametrize(
    "options",
    [
        dict(checkpoint__save_best=["rising", "peak"], checkpoint__max_keep_ckpts=1),
        dict(checkpoint__filename_tmpl="saved/step{:03d}.pt", checkpoint__save_begin=6),
        dict(checkpoint__filename_tmpl="latest.pth", checkpoint__max_keep_ckpts=1),
        dict(checkpoint__out_dir="out", checkpoint__published_keys=["state_dict"]),
    ],
    ids=["several metrics", "subdirectory", "constant name", "out_dir"],
)
def test_resuming_a_copy_leaves_the_original_unchanged(options, run):
    run("original", 6, **options)
    shutil.copytree("original", "copy", ignore=shutil.ignore_patterns("*.txt"))
    for path in Path("copy").glob("best_*"):  # as `cp -s` or a deduplication tool leaves it
        path.unlink()
        path.symlink_to(Path("original", path.name).absolute())
    original_files = read_files("original") | read_files("out/original")
    assert run("copy", 12, **options).iter == 12 and len(read_hyperparameters("copy")) == 6
    assert read_files("original") | read_files("out/original") == original_files
    assert torch.load(find_last_checkpoint("copy"))["meta"]["iter"] == 12
    if isinstance(options.get("checkpoint__save_best"), list):
        expected = ["best_peak_iter_6.pth", "best_rising_iter_12.pth", "iter_12.pth"]
        assert list_checkpoints("copy") == expected


def test_a_copy_of_the_same_name_cannot_reuse_the_out_dir(run):
    run("a/run", 3, checkpoint__out_dir="out")
    shutil.copytree("a", "b")
    with pytest.raises(Occ4dError, match=r"out/run contains the checkpoints of .*a/run"):
        run("b/run", 6, checkpoint__out_dir="out")
    shutil.rmtree("a")  # now it has been moved, not copied
    assert run("b/run", 6, checkpoint__out_dir="out").iter == 6


def test_published_checkpoints_are_loadable(run):
    run("run", 3, checkpoint__published_keys="state_dict")
    paths = list(Path("run").glob("*-*.pth"))
    assert len(paths) == 2
    for path in paths:
        assert set(torch.load(path)) == {"meta", "state_dict"} and Inferencer(path).model


def test_only_this_runs_checkpoints_are_deleted_or_replaced(run):
    run("run", 6)
    run("other", 9, randomness__seed=2)
    Path("run/.backup.1.pth").write_text("not an unfinished save")
    for name in "iter_3.pth", "iter_9.pth":
        shutil.copy(f"other/{name}", "run")
    with pytest.raises(Occ4dError, match=r"would overwrite .*run/iter_9.pth"):
        run("run", 12)
    assert len(read_hyperparameters("run")) == 6  # it stopped before the first iteration
    Path("run/iter_9.pth").unlink()
    run("run", 12, checkpoint__max_keep_ckpts=1)
    expected = [".backup.1.pth", "best_rising_iter_12.pth", "iter_12.pth", "iter_3.pth"]
    assert list_checkpoints("run") == expected
    with pytest.raises(Occ4dError, match="points outside"):
        run("new", 3, checkpoint__filename_tmpl="../other/iter_{}.pth")


def test_an_earlier_checkpoint_that_is_resumed_is_kept(run):
    run("run", 6)
    content = Path("run/iter_3.pth").read_bytes()
    run("run", 12, load_from="run/iter_3.pth", checkpoint__max_keep_ckpts=1)
    assert Path("run/iter_3.pth").read_bytes() == content


def test_the_saved_config_replaces_only_its_unedited_copy(config, root, monkeypatch):
    monkeypatch.setattr(Config, "pretty_text", property(lambda c: f"run_number = {c.run_number}"))
    saved_path = Path("run", config.name)

    def start_run(run_number, source=config):
        run_config = build_config(source, root, "run", 3)
        run_config.run_number = run_number
        build_runner(run_config)
        return saved_path.read_text()

    assert [start_run(1), start_run(2)] == ["run_number = 1", "run_number = 2"]
    Path(config.name).write_text(f"_base_ = {[str(config), str(saved_path)]}")
    assert start_run(3, config.name) == "run_number = 2"  # a base is an input
    saved_path.write_text("# edited")
    assert start_run(4) == "# edited"


@pytest.mark.parametrize("name", ["gast-tiny", "lightrocc-tiny"])
def test_a_released_checkpoint_resumes(name):
    directory = Path(os.environ.get("OCC4D_RELEASED_FILES", ""), "0.3.0")
    if not directory.is_dir():
        pytest.skip("OCC4D_RELEASED_FILES has no directory 0.3.0")
    Path("run").mkdir()
    iteration = torch.load(directory / f"{name}.pth")["meta"]["iter"]
    shutil.copyfile(directory / f"{name}.pth", f"run/iter_{iteration}.pth")
    options = {"train_cfg.max_iters": iteration + 1, "val_dataloader.dataset.indices": 1}
    options |= {"default_hooks.checkpoint.max_keep_ckpts": 1, "resume": True}
    options |= UPGRADE_OVERRIDES.get(name, {})
    train(resolve_config(name, options, directory / "recording", work_dir="run"))
    assert [path.name for path in Path("run").glob("iter_*")] == [f"iter_{iteration + 1}.pth"]
