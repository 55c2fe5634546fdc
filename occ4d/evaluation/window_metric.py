"""The base class of metrics that count each window once, even if several ranks receive it."""

import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmengine.dist import all_gather_object, get_rank
from mmengine.evaluator import BaseMetric


def get_window_id(sample: Any) -> tuple | None:
    """Return what identifies a sample's window, or None if it does not name its frame."""
    if sample.get("frame") is None:
        return None
    return sample.get("source", ""), sample.get("scene", ""), sample.get("frame")


class WindowMetric(BaseMetric):
    """Stores counts by window id. Subclasses implement `count_window` and `compute_metrics`.

    Attributes:
        report: all metrics of the last evaluation; `evaluate` returns the headline ones.
        window_count: the number of distinct windows in the last evaluation.
    """

    default_prefix = ""

    def __init__(self) -> None:
        super().__init__(prefix="")
        self.report: dict[str, Any] = {}
        self.window_count = 0
        # Compressed into one buffer: small arrays that persist would fragment the heap.
        self.buffer, self.spans = bytearray(), dict[tuple, slice]()

    def count_window(self, sample: Mapping[str, Any]) -> Any:
        """Return picklable counts, or None for a window that does not count."""
        raise NotImplementedError

    def compute_metrics(self, results: Iterable[Any]) -> dict[str, float]:
        """Reduce the windows' counts, which arrive in the order of their ids."""
        raise NotImplementedError

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            window_id = get_window_id(sample) or ("", "", len(self.spans), get_rank())
            if window_id not in self.spans:
                start = len(self.buffer)
                self.buffer += zlib.compress(pickle.dumps(self.count_window(sample)), 1)
                self.spans[window_id] = slice(start, len(self.buffer))

    def evaluate(self, size: int) -> dict[str, float]:
        per_rank = all_gather_object((self.buffer, self.spans))
        self.buffer, self.spans = bytearray(), {}
        windows = {key: (buffer, span) for buffer, spans in per_rank for key, span in spans.items()}
        self.window_count = len(windows)
        ordered = (windows[key] for key in sorted(windows))
        counts = (pickle.loads(zlib.decompress(buffer[span])) for buffer, span in ordered)
        return self.compute_metrics(window for window in counts if window is not None)
