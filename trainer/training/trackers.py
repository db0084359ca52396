"""--log_with: checking and starting TensorBoard or wandb through accelerate."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import filter_trackers
lazy import wandb
lazy from wandb.errors import Error as WandbError

from cache.io.atomic import write_text
from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError
from trainer.checkpoint.run_directory import WANDB_ID_FILE
from trainer.training.settings import TrainingSettings

PROJECT_NAME = "stateplay-trainer"
WANDB_OFFLINE_MODES = ("offline", "dryrun", "disabled")
WANDB_LOGIN_TIMEOUT_SECONDS = 60
WANDB_ID_LENGTH = 12


def check_tracker(settings: TrainingSettings, ranks: Ranks) -> None:
    """Raise UserError if the tracker is not installed or not logged in. Call it before loading the model."""
    name = settings.log_with
    if name != "none" and not filter_trackers([name], settings.output_path):
        raise UserError(f"--log_with {name} needs that package. Install it with `pip install {name}`.")
    if name == "wandb" and ranks.is_main:
        with _report_wandb_errors():
            if wandb.setup().settings.mode not in WANDB_OFFLINE_MODES:
                wandb.login(timeout=WANDB_LOGIN_TIMEOUT_SECONDS)


def start_tracker(settings: TrainingSettings, accelerator: Accelerator, run_directory: Path, step: int) -> None:
    """Start the tracker of --log_with, so that `accelerator.log` continues the run's charts after `step`."""
    accelerator.project_configuration.set_directories(str(run_directory))
    accelerator.log_with = filter_trackers([settings.log_with], str(run_directory))
    config = {name: value if isinstance(value, int | float) else str(value) for name, value in vars(settings).items()}
    if settings.log_with == "tensorboard":
        accelerator.init_trackers(PROJECT_NAME, config, {"tensorboard": {"purge_step": step + 1}})
        return

    run_id = _get_or_create_wandb_id(run_directory)
    options = {"dir": str(run_directory), "name": run_directory.name, "id": run_id, "resume": "allow"}
    with _report_wandb_errors():
        accelerator.init_trackers(PROJECT_NAME, config, {"wandb": options})


@contextmanager
def _report_wandb_errors() -> Iterator[None]:
    try:
        yield
    except WandbError as error:
        raise UserError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error


def _get_or_create_wandb_id(run_directory: Path) -> str:
    """The id is stored with the run, so that a resume continues the same charts."""
    path = run_directory / WANDB_ID_FILE
    if not path.exists():
        write_text(path, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:WANDB_ID_LENGTH])
    return path.read_text().strip()
