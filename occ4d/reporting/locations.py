"""Record where a run's files are, so that `occ4d compare` can print commands that draw it."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from occ4d.fileio.files import atomic_path
from occ4d.reporting.schema import Locations


def locate_forecasts(
    directory: str | Path, dataset: Any, config_path: str | None = None
) -> dict[str, str]:
    """Return the `locations` of saved forecasts. `config_path` is for those without a manifest."""
    locations = Locations(
        data_root=str(dataset.root), forecasts=str(Path(directory)), config=config_path
    )
    return locations.model_dump(exclude_none=True)


def locate_model(runner: Any, checkpoint: str | Path | None) -> dict[str, str]:
    """Return the `locations` of a test that saved no forecasts, and keep a copy of its config.

    The copy has all overrides, and is named after the settings that determine the forecasts. The
    config in the work directory would not do, because the next test replaces it.
    """
    config = runner.cfg.to_dict()
    settings = json.dumps([config["model"], config["test_dataloader"]["dataset"]], default=str)
    logged_path = next(Path(runner.log_dir, "vis_data").glob("config.*"))
    name = hashlib.sha256(settings.encode()).hexdigest()[:8] + logged_path.suffix
    path = Path(config["work_dir"], "configs", name)
    with atomic_path(path) as temporary_path:
        shutil.copyfile(logged_path, temporary_path)
    locations = Locations(config=str(path), checkpoint=str(checkpoint) if checkpoint else None)
    return locations.model_dump(exclude_none=True)
