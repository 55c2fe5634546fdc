"""A hook that visualises test and validation windows."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from occ4d.engine.launch import get_model
from occ4d.errors import Occ4dError
from occ4d.registry import HOOKS
from occ4d.visualization.visualizer import build_visualizer


@HOOKS.register_module()
class VisualizationHook(Hook):
    """Draws windows with the config's visualizer.

    Args:
        show_dir: receives `<scene>/<token>.png` of every test window, and of a validation's under
            `iter_<n>/`. Every rank draws its windows. If None, a test draws nothing, and a
            validation sends rank 0's windows to the visualizer's backends, such as TensorBoard.
        interval: a validation draws the first window of every `interval`-th batch.
    """

    def __init__(self, show_dir: str | Path | None = None, interval: int = 50) -> None:
        if interval < 1:
            raise Occ4dError(f"VisualizationHook's interval is {interval}. Use 1 or more.")
        self.show_dir, self.interval = show_dir and Path(show_dir), interval

    def before_val(self, runner: Runner) -> None:
        self._prepare(runner, runner.val_dataloader.dataset)

    def before_test(self, runner: Runner) -> None:
        self._prepare(runner, runner.test_dataloader.dataset)

    def _prepare(self, runner: Runner, dataset: Any) -> None:
        self.model = get_model(runner)
        meta = dataset.metainfo | dict(trajectory=self.model.trajectory)
        backends = list(runner.visualizer._vis_backends.values())
        self.visualizer = build_visualizer(runner.cfg, meta, vis_backends=backends)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.model.explain = self._should_draw(runner, batch_idx)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self.show_dir:
            self.model.explain = True

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        if self._should_draw(runner, batch_idx):
            self._draw(outputs[:1], self.show_dir and self.show_dir / f"iter_{runner.iter}", runner)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        if self.show_dir:
            self._draw(outputs, self.show_dir, runner)

    def _should_draw(self, runner: Runner, batch_index: int) -> bool:
        return batch_index % self.interval == 0 and bool(self.show_dir or runner.rank == 0)

    def _draw(self, samples: list, output_directory: Any, runner: Runner) -> None:
        self.model.explain = False
        for sample in samples:
            self.visualizer.add_datasample(
                f"{sample.scene}_{sample.frame}",
                data_sample=sample,
                step=runner.iter,
                out_file=Path(output_directory, sample.scene, f"{sample.token}.png")
                if output_directory
                else None,
            )
