"""The one forecast type, which models, metrics, visualization and files share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from occ4d.instances import Instances

# A data sample stores each field as `pred_<name>`, except these.
_SAMPLE_KEYS = dict(present_from_future="pred_poses")


@dataclass(frozen=True)
class Forecast:
    """A forecaster's output. A field that it does not predict is None.

    A semantic forecaster returns a batch, in which each tensor has a leading B axis. Everywhere
    else a forecast is of one window, with these shapes.

    Attributes:
        future: (F, X, Y, Z) uint8 labels.
        past: (H, X, Y, Z) uint8 reconstruction of the history.
        present_from_future: (F, 4, 4) ego poses, predicted from the past alone.
        probabilities: (F, X, Y, Z) of being occupied.
        paths, path_probabilities: (K, F, 4, 4) and (K,) candidates for the ego's path.
        times: (F,) seconds from the present, if they are not the data set's.
        instances: objects over the present and the F future frames.
        gaussians: the instances' `means`, `scales`, `rotations` and `opacities`.
        queries: the `scores` and present `centres` of all candidate instances.
    """

    future: Tensor | None = None
    past: Tensor | None = None
    present_from_future: Tensor | None = None
    probabilities: Tensor | None = None
    paths: Tensor | None = None
    path_probabilities: Tensor | None = None
    times: Tensor | None = None
    instances: Instances | None = None
    gaussians: dict[str, NDArray] | None = None
    queries: dict[str, NDArray] | None = None

    @classmethod
    def join(cls, batches: Sequence["Forecast"]) -> "Forecast":
        """Concatenate batches along their B axis."""
        if len(batches) == 1:
            return batches[0]
        names = batches[0].get_fields()
        joined: dict[str, Any] = {n: torch.cat([vars(b)[n] for b in batches]) for n in names}
        return cls(**joined)

    @classmethod
    def from_sample(cls, sample: Any) -> "Forecast":
        """Read the `pred_` fields of a data sample, or of its dict."""
        return cls(**{field.name: sample.get(_get_sample_key(field.name)) for field in fields(cls)})

    def to_sample_fields(self) -> dict[str, Any]:
        return {_get_sample_key(name): value for name, value in self.get_fields().items()}

    def get_fields(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __getitem__(self, index: int) -> "Forecast":
        """Return one window of a batch."""
        return Forecast(**{name: value[index] for name, value in self.get_fields().items()})


def _get_sample_key(name: str) -> str:
    return _SAMPLE_KEYS.get(name, f"pred_{name}")
