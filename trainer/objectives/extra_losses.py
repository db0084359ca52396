"""--extra_loss: importing a user's loss functions, and validating what they return."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cache.runtime.ranks import Ranks
from stateplay_models.errors import UserError
from trainer.objectives.base import LossTerm
from trainer.objectives.extra_loss_flag import ExtraLossSpec, parse_extra_losses
from trainer.objectives.source_digest import compute_source_digest
lazy from trainer.objectives.video import VideoOutputs

IDENTITY_KEY = "--extra_loss"  # serialized in state.json


@dataclass(frozen=True)
class ExtraLosses:
    terms: list[LossTerm]
    descriptions: list[str]  # each term's name, weight and source digest, without its path, which may change

    @property
    def identity(self) -> dict[str, list[str] | None]:
        """What a resumed run must repeat. None equals the missing key of a state from before the flag."""
        return {IDENTITY_KEY: self.descriptions or None}

    def check_ranks_agree(self, ranks: Ranks) -> None:
        """Each machine imports its own copy of the code. Every rank must call this."""
        descriptions_by_rank = ranks.all_gather(", ".join(self.descriptions) or "unset")
        for rank, descriptions in enumerate(descriptions_by_rank):
            if descriptions != descriptions_by_rank[0]:
                raise UserError(
                    f"--extra_loss is {descriptions_by_rank[0]} on rank 0, but {descriptions} on rank {rank}. "
                    "Give all ranks the same command and the same code."
                )


def load_extra_losses(flag_values: Iterable[str]) -> ExtraLosses:
    """Import the functions that the values of --extra_loss name. Each file is executed once."""
    module_by_location: dict[str, ModuleType] = {}
    terms = []
    descriptions = []
    for spec in parse_extra_losses(flag_values):
        if spec.location not in module_by_location:
            module_by_location[spec.location] = _import_module(spec)
        module = module_by_location[spec.location]
        function = _get_function(module, spec)
        digest = compute_source_digest(module, spec.function_name)
        terms.append(LossTerm(spec.function_name, _ValidatedLoss(spec.function_name, function), spec.weight))
        descriptions.append(f"{spec.function_name}={spec.weight} (source digest {digest})")
    return ExtraLosses(terms, descriptions)


class _ValidatedLoss:
    """Calls a user's function, and turns its exceptions and invalid results into a UserError."""

    def __init__(self, name: str, function: Callable[[VideoOutputs], Any]) -> None:
        self._label = f"--extra_loss {name}"
        self._function = function
        self._has_returned_gradient = False

    def __call__(self, outputs: VideoOutputs) -> Tensor:
        try:
            losses = self._function(outputs)
        except MemoryError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UserError(f"{self._label} raised {_describe_exception(error)}") from error
        self._validate_result(losses, outputs.prediction)
        if torch.is_grad_enabled():
            self._validate_gradient(losses, outputs)
        return losses.float()

    def _validate_result(self, losses: Any, prediction: Tensor) -> None:
        clip_count = len(prediction)
        if not isinstance(losses, Tensor):
            actual = f"a value of type {type(losses).__name__}"
        elif not losses.is_floating_point():
            actual = f"a tensor of dtype {losses.dtype}"
        elif losses.shape != (clip_count,):
            actual = f"a tensor of shape {list(losses.shape)}"
        elif losses.device != prediction.device:
            actual = f"a tensor on {losses.device}"
        else:
            return
        raise UserError(
            f"{self._label} returned {actual}. It must return one value per clip: a floating-point tensor of shape "
            f"[{clip_count}] on {prediction.device}, such as errors.flatten(1).mean(1)."
        )

    def _validate_gradient(self, losses: Tensor, outputs: VideoOutputs) -> None:
        """Only the first result needs a gradient, so that a constant for a rare batch does not end a long run."""
        if not self._has_returned_gradient and not _has_gradient_path(losses, outputs):
            raise UserError(
                f"{self._label} returned a tensor without a gradient, so it would train nothing. Compute it from "
                "outputs.prediction or a trainable outputs.latent_state, without detach(), item() or no_grad()."
            )
        self._has_returned_gradient = True


def _has_gradient_path(losses: Tensor, outputs: VideoOutputs) -> bool:
    """Return whether autograd connects `losses` to an output of the model.

    `losses.requires_grad` does not tell: a user's own network sets it even if its input is detached.
    """
    output_nodes = {value.grad_fn for value in vars(outputs).values() if isinstance(value, Tensor)}
    pending_nodes = [losses.grad_fn]
    visited_nodes = set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in visited_nodes:
            continue
        if node in output_nodes:
            return True
        visited_nodes.add(node)
        pending_nodes.extend(next_node for next_node, _ in node.next_functions)
    return False


def _import_module(spec: ExtraLossSpec) -> ModuleType:
    if spec.is_file and not Path(spec.location).is_file():
        raise UserError(f"--extra_loss {spec.function_name}: the file {spec.location} does not exist. Check the path.")
    try:
        if spec.is_file:
            return _execute_file(Path(spec.location))
        return importlib.import_module(spec.location)
    except (Exception, SystemExit) as error:
        message = f"--extra_loss {spec.function_name}: importing {spec.location} raised {_describe_exception(error)}"
        if isinstance(error, ModuleNotFoundError):
            message += " Install that module, or add its directory to PYTHONPATH."
        raise UserError(message) from error


def _execute_file(path: Path) -> ModuleType:
    """Compile the source itself: cached bytecode can be stale, and would be written beside the user's file."""
    module_spec = importlib.util.spec_from_file_location(f"_extra_loss_{path.stem}", path)
    assert module_spec is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module.__name__] = module  # dataclasses look up their module there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _get_function(module: ModuleType, spec: ExtraLossSpec) -> Callable[[VideoOutputs], Any]:
    function = getattr(module, spec.function_name, None)
    if not callable(function):
        function_names = [name for name, _ in inspect.getmembers(module, inspect.isfunction)]
        raise UserError(
            f"--extra_loss: {spec.location} has no function {spec.function_name}. "
            f"Its functions are: {', '.join(function_names) or 'none'}."
        )
    return function


def _describe_exception(error: BaseException) -> str:
    """Return the exception's type and message, with the outermost line of the user's code that led to it."""
    description = f"{type(error).__name__}: {error}"
    for frame in traceback.extract_tb(error.__traceback__):
        is_import_machinery = frame.filename == importlib.__file__ or frame.filename.startswith("<frozen ")
        if frame.filename != __file__ and not is_import_machinery:
            return f"{description} ({frame.filename}, line {frame.lineno})."
    return f"{description}."
