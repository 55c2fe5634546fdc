"""mmengine's `Runner`, as occ4d's commands use it."""

import filecmp
import logging
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from mmengine import runner as mmengine
from mmengine.dist import broadcast_object_list, master_only
from mmengine.logging import MMLogger

from occ4d.engine.progress import ProgressBarHook
from occ4d.engine.schedules import resolve_scheduler_end
from occ4d.errors import Occ4dError
from occ4d.fileio.files import atomic_path

_timestamps: set[str] = set()  # of the runners that this process has built


class Runner(mmengine.Runner):
    """Overwrites no config file except an earlier copy, and shares no state with another run."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.set_console_level(self.logger.level)

    def build_logger(self, *arguments: Any, **options: Any) -> MMLogger:
        """Build a logger that writes the environment, config and hook list only to the log file."""
        self.logger = super().build_logger(*arguments, **options)
        self.console_level = self.logger.handlers[0].level
        self.set_console_level(logging.WARNING)
        return self.logger

    def set_console_level(self, level: int) -> None:
        """Print only messages from `level` up. The log file keeps the config's `log_level`."""
        self.logger.handlers[0].setLevel(max(level, self.console_level))

    def train(self) -> Any:
        with self._close_progress_bars():
            return super().train()

    def test(self) -> Any:
        with self._close_progress_bars():
            return super().test()

    @contextmanager
    def _close_progress_bars(self) -> Iterator[None]:
        """mmengine skips `after_run` on an error, whose message would continue the bar's line."""
        try:
            yield
        finally:
            for hook in self.hooks:
                if isinstance(hook, ProgressBarHook):
                    hook.bar.close()

    @master_only
    def dump_config(self) -> None:
        """Save the config in the log directory, and in the work directory if its name is free."""
        name = Path(self.cfg.filename or f"{self.timestamp}.py").name
        path = Path(self.work_dir, name)
        log_copy = Path(self.log_dir, "vis_data", f"config{path.suffix}")  # as in LocalVisBackend
        can_write = not path.exists() or self._is_replaceable(path, f"*/vis_data/{log_copy.name}")
        with atomic_path(log_copy) as temporary_path:
            self.cfg.dump(temporary_path)
        if can_write:
            with atomic_path(path) as temporary_path:
                shutil.copyfile(log_copy, temporary_path)
        else:
            self.logger.info(f"{path} is left unchanged. This run's config is in {log_copy}.")

    def _is_replaceable(self, path: Path, log_copy_pattern: str) -> bool:
        """Return whether `path` is an unedited copy by an earlier run, and no input of this one."""
        # `cfg.text` contains the absolute path of the config and of each base, one to a line.
        input_paths = [line for line in self.cfg.text.splitlines() if line.endswith(path.suffix)]
        if path.resolve() in (Path(line).resolve() for line in input_paths):
            return False
        log_copies = Path(self.work_dir).glob(log_copy_pattern)
        return any(filecmp.cmp(path, log_copy, shallow=False) for log_copy in log_copies)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        super().setup_env(env_cfg)
        # The timestamp names the log directory, logger and message hub, so runs that start in one
        # second would share their logs and best scores.
        timestamps = [self.timestamp]
        for number in count(2):
            if not (timestamps[0] in _timestamps or Path(self.work_dir, timestamps[0]).exists()):
                break
            timestamps = [f"{self.timestamp}_{number}"]
        broadcast_object_list(timestamps)
        self._timestamp = timestamps[0]
        _timestamps.add(self.timestamp)

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        """mmengine imports torchvision only to log its version, which takes over a second."""
        if "torchvision" in sys.modules or find_spec("torchvision") is None:
            return super()._log_env(env_cfg)
        stub = sys.modules["torchvision"] = ModuleType("torchvision")
        try:
            vars(stub)["__version__"] = version("torchvision")
            return super()._log_env(env_cfg)
        finally:
            del sys.modules["torchvision"]

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict[str, Any] | None = None) -> None:
        """Scale the learning rate by the total batch size, which includes accumulation."""
        if auto_scale_lr and auto_scale_lr.get("enable"):
            if "base_batch_size" not in auto_scale_lr:
                raise Occ4dError("--auto-scale-lr needs auto_scale_lr.base_batch_size. Set it.")
            accumulation_count = self.cfg.optim_wrapper.get("accumulative_counts", 1)
            base_batch_size = auto_scale_lr["base_batch_size"] / accumulation_count
            super().scale_lr(optim_wrapper, dict(enable=True, base_batch_size=base_batch_size))

    def _build_param_scheduler(self, scheduler: Any, optim_wrapper: Any) -> list[Any]:
        schedulers = [
            resolve_scheduler_end(self, config) if isinstance(config, Mapping) else config
            for config in (scheduler if isinstance(scheduler, Sequence) else [scheduler])
        ]
        return super()._build_param_scheduler(schedulers, optim_wrapper)
