"""The provenance record. A manifest and a result each contain its fields at their top level."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from occ4d.configuration.catalogue import STATED_CHOICES
from occ4d.provenance.settings import MODEL, Effect, select_settings


class Record(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Training(Record, extra="allow"):
    """How weights were trained. A checkpoint stores it as `meta["occ4d"]["training"]`.

    Attributes:
        recipe: a hash of the settings that affect the weights, without the seed.
        data_hash: of the training inputs and labels. None if they are unknown.
        masks_hash: of the training masks, if the data set applies any.
        initial_weights_hash: of the weights that were loaded from files, if any were.
    """

    recipe: str | None = None
    seed: int | None = None
    iterations: int | None = None
    execution: str | None = None
    precision: str | None = None
    data_hash: str | None = None
    masks_hash: str | None = None
    initial_weights_hash: str | None = None


class Checkpoint(Record):
    file: str | None = None
    sha256: str
    training: Training | None = None


class ContentHashes(Record):
    """Of what a data set reads. A result has them in its `data`."""

    inputs_hash: str | None = None
    labels_hash: str | None = None
    masks_hash: str | None = None


class Provenance(Record):
    """The source of forecasts. docs/reference/files.md describes the fields."""

    method: str
    input: str
    trajectory: str
    tuned_on_val: bool = False
    pose_noise: float = 0.0
    model: dict[str, Any] | None = None
    images: Any = None
    checkpoint: Checkpoint | None = None
    execution: str | None = None
    precision: str | None = None
    device: str | None = None

    @field_validator("input", "trajectory", mode="before")
    @classmethod
    def _check_choice(cls, value: Any, info: ValidationInfo) -> str:
        stated, choices = str(value).lower(), STATED_CHOICES[str(info.field_name)]  # JSON's `true`
        if stated not in choices:
            raise ValueError(f"should be one of {', '.join(choices)}")
        return stated

    def dump_provenance(self) -> dict[str, Any]:
        """Return the record's fields as JSON values, without those that a file left out."""
        return self.model_dump(include=set(Provenance.model_fields), exclude_unset=True)

    def get_experiment(self) -> dict[str, str]:
        """Return, by dotted key, what runs must share to count as seeds of one experiment."""
        fields = self.dump_provenance()
        training = (fields.pop("checkpoint", None) or {}).get("training") or {}
        fields["training"] = training | dict(seed=None)
        return flatten_settings(fields | dict(method=None, device=None))

    def get_forecast_source(self) -> dict[str, str]:
        """Return, by dotted key, what must be equal for forecasts to differ by rounding at most."""
        fields = self.dump_provenance() | dict(
            checkpoint=self.checkpoint and self.checkpoint.sha256
        )
        ignored = {"device", *select_settings(MODEL, Effect.EXECUTION | Effect.WEIGHTS)}
        settings = flatten_settings(fields)
        return {key: settings[key] for key in settings if key.rpartition(".")[2] not in ignored}


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return nested settings as text by dotted key, without those that are None."""

    def iter_items(prefix: str, values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in values.items():
            if isinstance(value, Mapping):
                yield from iter_items(f"{prefix}{key}.", value)
            elif value is not None:
                yield f"{prefix}{key}", str(value)

    return dict(iter_items("", settings))
