"""Atomic checkpoint writes: a killed process or a full disk never corrupts a checkpoint."""

import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any

import torch
from mmengine import hooks as mmengine
from mmengine.dist import all_reduce, is_main_process, master_only
from mmengine.fileio import LocalBackend, register_backend
from mmengine.runner import Runner

from occ4d.engine.checkpoint_directory import INTERRUPTED, CheckpointDirectory, get_run_id
from occ4d.engine.guard import are_all_finite
from occ4d.engine.launch import is_true_on_any_rank
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path
from occ4d.registry import HOOKS

POINTER_FILE_NAME = "last_checkpoint"
_RESUMABLE_STEM = re.compile(r"(epoch|iter)_\d+|interrupted")


def list_checkpoints(directory: str | Path) -> list[Path]:
    return list(Path(directory).glob("[!.]*.pth"))  # hidden files are incomplete writes


def find_last_checkpoint(work_dir: str | Path) -> str | None:
    """Return the newest resumable checkpoint, also if `work_dir` has been moved."""
    pointer = Path(work_dir, POINTER_FILE_NAME)
    if pointer.exists() and (recorded := pointer.read_text().strip()):
        return str(_find_in_directory(work_dir, recorded) or recorded)
    # A run may have been killed after its first checkpoint, before it wrote the pointer file.
    resumable_paths = [p for p in list_checkpoints(work_dir) if _RESUMABLE_STEM.fullmatch(p.stem)]
    return str(max(resumable_paths, key=os.path.getmtime)) if resumable_paths else None


def _find_in_directory(directory: str | Path, recorded_path: str) -> Path | None:
    """Find a file by the path that it had before `directory` was moved or copied."""
    parts = Path(recorded_path.lstrip("/")).parts
    candidates = (Path(directory, *parts[start:]) for start in reversed(range(len(parts))))
    return next(filter(Path.exists, candidates), None)


def _is_last_checkpoint(path: str | Path | None, work_dir: str | Path) -> bool:
    last_path = find_last_checkpoint(work_dir)
    return bool(path and last_path and Path(path).resolve() == Path(last_path).resolve())


def check_checkpoint_directory(directory: str | Path, resume_path: str | Path | None) -> None:
    """Raise if `directory` contains checkpoints of a run that `resume_path` does not continue."""
    if resume_path and Path(directory).resolve() in Path(resume_path).resolve().parents:
        return
    if list_checkpoints(directory) and not _is_last_checkpoint(resume_path, directory):
        raise Occ4dError(
            f"{directory} contains an earlier run's checkpoints. Continue it with --resume "
            "(or --resume and one of those files), or choose another --work-dir."
        )


@register_backend("atomic")
class AtomicBackend(LocalBackend):
    """Writes local files atomically; for `CheckpointHook`'s `backend_args`."""

    def put(self, obj: bytes, filepath: str | Path) -> None:
        try:
            with atomic_path(filepath) as temporary_path, temporary_path.open("wb") as file:
                file.write(obj)
                file.flush()
                os.fsync(file.fileno())  # otherwise a crash could leave an empty file
        except OSError as error:
            raise Occ4dError(
                f"Can't write {filepath} ({error.strerror}). Earlier checkpoints are intact. Free "
                "disk space, then continue with --resume."
            ) from None


@HOOKS.register_module()
class CheckpointHook(mmengine.CheckpointHook):
    """Replaces mmengine's hook. It deletes old checkpoints only after the new one is complete."""

    out_dir: str

    def before_train(self, runner: Runner) -> None:
        work_dir, runtime_info = Path(runner.work_dir), runner.message_hub.runtime_info
        is_default = self.out_dir is None or Path(self.out_dir).resolve() == work_dir.resolve()
        path = work_dir if is_default else Path(self.out_dir, work_dir.name).absolute()
        self.out_dir, self.has_checked_directory, self.improved_best = str(path), False, False
        runner.logger.info(f"Checkpoints will be saved to {path}.")
        # The last checkpoint of a resumed run is rotated like its other checkpoints.
        is_continuing = runner._resume and _is_last_checkpoint(runner._load_from, work_dir)
        input_path = None if is_continuing else runner._load_from
        run_id = get_run_id(runtime_info)
        self.directory = CheckpointDirectory(path, self.filename_tmpl, run_id, input_path)
        self.last_ckpt = runtime_info.get("last_ckpt")
        self.outdated_best_names: list[str] = []
        if is_main_process():
            self._check_directory(runner)
            self._reject_shared_out_dir(runner)
            self.directory.prepare(runner.epoch if self.by_epoch else runner.iter)
            self._restore_best_checkpoints(runner)
        runner.message_hub.update_info("work_dir", runner.work_dir)

    def after_val(self, runner: Runner) -> None:
        """Record a new best checkpoint in a resumable one, once every hook has had the metrics."""
        if not hasattr(self, "directory") or not is_true_on_any_rank(self.improved_best):
            return
        step = self._get_completed_step(runner)
        if self.last_ckpt is not None or (self.interval > 0 and step >= self.save_begin):
            self._save_completed_step(runner)
        for name in self.outdated_best_names:
            self.directory.delete(name)
        self.improved_best, self.outdated_best_names = False, []

    def after_train(self, runner: Runner) -> None:
        if self.save_last and getattr(runner.train_loop, "stop_training", False):
            self._save_completed_step(runner)  # mmengine saves only at the scheduled end
        if self.published_keys is not None and is_main_process():
            keys = [f"best_ckpt{suffix}" for suffix in self._get_key_suffixes()]
            paths = [self.last_ckpt if self.save_last else None]
            for path in filter(None, [*paths, *map(runner.message_hub.get_info, keys)]):
                if found := _find_in_directory(self.out_dir, path):
                    self._publish_model(runner, str(found))

    def save_interrupted(self, runner: Runner) -> None:
        """Save between two iterations. The next regular checkpoint deletes this file."""
        self._save(
            runner, INTERRUPTED, dict(epoch=runner.epoch, iter=runner.iter), is_resumable=True
        )
        runner.logger.warning(
            f"Stopped by SIGTERM after iteration {runner.iter}, and saved {self.last_ckpt}. "
            "Continue with --resume."
        )

    def _get_completed_step(self, runner: Runner) -> int:
        return max(runner.epoch, 1) if self.by_epoch else runner.iter

    def _save_completed_step(self, runner: Runner) -> None:
        step = self._get_completed_step(runner)
        if not is_true_on_any_rank(self.directory.is_input(self.filename_tmpl.format(step))):
            self._save_checkpoint_with_step(
                runner, step, dict(epoch=runner.epoch, iter=runner.iter)
            )

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        outdated = {INTERRUPTED}
        if self.max_keep_ckpts > 0:
            earlier_steps = runner.message_hub.get_info("keep_ckpt_ids", [])
            steps = [*(earlier for earlier in earlier_steps if earlier != step), step]
            outdated.update(map(self.filename_tmpl.format, steps[: -self.max_keep_ckpts]))
            runner.message_hub.update_info("keep_ckpt_ids", steps[-self.max_keep_ckpts :])
        name = self.filename_tmpl.format(step)
        self._save(runner, name, meta)
        for outdated_name in outdated - {name} if is_main_process() else ():
            self.directory.delete(outdated_name)

    def _get_key_suffixes(self) -> list[str]:
        """Return the suffix of `best_score` and `best_ckpt` in the message hub, for each metric."""
        metrics = self.key_indicators if self.save_best else []
        return [f"_{metric}" if len(metrics) > 1 else "" for metric in metrics]

    def _restore_best_checkpoints(self, runner: Runner) -> None:
        """Look for each recorded file in this directory: its path may be that of the original."""
        hub = runner.message_hub
        for metric, suffix in zip(self.save_best or (), self._get_key_suffixes(), strict=True):
            name = Path(hub.get_info(f"best_ckpt{suffix}") or "").name
            prefix = "best_" if metric == "auto" else f"best_{metric}_".replace("/", "_")
            if name.startswith(prefix) and self.directory.is_owned(name):
                hub.update_info(f"best_ckpt{suffix}", str(Path(self.out_dir, name)))
            else:
                hub.pop_info(f"best_ckpt{suffix}")
                hub.pop_info(f"best_score{suffix}")

    @master_only
    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not (self.save_best and hasattr(self, "directory")):  # `runner.val()` trains nothing
            return
        if "auto" in self.key_indicators:
            self._init_rule(self.rules, [next(iter(metrics))])
        hub, suffixes = runner.message_hub, self._get_key_suffixes()
        regular_name = self.filename_tmpl.format(self._get_completed_step(runner))
        for metric, rule, suffix in zip(self.key_indicators, self.rules, suffixes, strict=True):
            if metric not in metrics:
                raise Occ4dError(
                    f"save_best is {metric!r}, which validation does not report. Use one of "
                    f"{', '.join(metrics):.200}."
                )
            best_score = hub.get_info(f"best_score{suffix}", self.init_value_map[rule])
            score = metrics[metric]
            if score is None or not self.is_better_than[metric](score, best_score):
                continue
            name = f"best_{metric}_{regular_name}".replace("/", "_")
            previous_path = hub.get_info(f"best_ckpt{suffix}")
            if previous_path and Path(previous_path).name != name:
                self.outdated_best_names.append(Path(previous_path).name)
            hub.update_info(f"best_score{suffix}", score)
            hub.update_info(f"best_ckpt{suffix}", str(Path(self.out_dir, name)))
            self._write(runner, name, dict(epoch=runner.epoch, iter=runner.iter), False, False)
            runner.logger.info(f"The best checkpoint, with {metric} {score:.4f}, is {name}.")
            self.improved_best = True

    def _publish_model(self, runner: Runner, ckpt_path: str) -> None:
        """Write a copy with the `published_keys`, under a name that contains its hash."""
        checkpoint, path = torch.load(ckpt_path, "cpu", weights_only=True), Path(ckpt_path)
        # Without these two, occ4d could not load the copy.
        meta = {k: v for k, v in checkpoint["meta"].items() if k in ("occ4d", "dataset_meta")}
        published = {k: v for k, v in checkpoint.items() if k in self.published_keys}
        torch.save(dict(meta=meta) | published, buffer := io.BytesIO())
        digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
        path = path.with_name(f"{path.stem}-{digest[:8]}.pth")
        AtomicBackend().put(buffer.getvalue(), path)
        runner.logger.info(f"The checkpoint {ckpt_path} is published as {path}.")

    def _save(
        self, runner: Runner, name: str, meta: dict[str, int], is_resumable: bool = False
    ) -> None:
        # Gradients that are still being accumulated are saved too, so average them over the ranks.
        for parameter in runner.model.parameters():
            if parameter.grad is not None:
                all_reduce(parameter.grad, "mean")
        self.last_ckpt = str(Path(self.out_dir, name))
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        if is_main_process():
            parts = self.save_optimizer or is_resumable, self.save_param_scheduler or is_resumable
            self._write(runner, name, meta, *parts)
            AtomicBackend().put(
                os.fsencode(self.last_ckpt), Path(runner.work_dir, POINTER_FILE_NAME)
            )

    def _write(
        self,
        runner: Runner,
        name: str,
        meta: dict[str, int],
        save_optimizer: bool,
        save_param_scheduler: bool,
    ) -> None:
        self._check_before_write(runner)
        self.directory.register_write(name)
        runner.save_checkpoint(
            self.out_dir,
            name,
            save_optimizer=save_optimizer,
            save_param_scheduler=save_param_scheduler and runner.param_schedulers is not None,
            meta=meta,
            backend_args=dict(backend="atomic"),
        )

    def _check_before_write(self, runner: Runner) -> None:
        if not are_all_finite(runner.model.state_dict().values()):
            raise Occ4dError(
                f"The weights are not finite at iteration {runner.iter}, so they were not saved. "
                "Lower the learning rate, and start again or from an earlier checkpoint."
            )
        if not self.has_checked_directory:
            self._check_directory(runner)  # another run may have started here at the same time
        self.has_checked_directory = True

    def _check_directory(self, runner: Runner) -> None:
        resume_path = runner._resume and (
            runner._load_from or find_last_checkpoint(runner.work_dir)
        )
        check_checkpoint_directory(self.out_dir, resume_path or None)

    def _reject_shared_out_dir(self, runner: Runner) -> None:
        """A copied work directory that keeps its name maps to the original's `out_dir`."""
        original = Path(runner.message_hub.get_info("work_dir", runner.work_dir))
        if original.resolve() == Path(runner.work_dir).resolve():
            return
        path = find_last_checkpoint(original)
        if path and Path(path).resolve().is_relative_to(Path(self.out_dir).resolve()):
            raise Occ4dError(
                f"{self.out_dir} contains the checkpoints of {original}. Rename this work "
                "directory, or set another default_hooks.checkpoint.out_dir."
            )
