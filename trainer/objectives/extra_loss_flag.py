"""The syntax of --extra_loss, and the metric names that a loss may not take. Importing this loads no large library."""

from argparse import ArgumentTypeError
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cache.runtime.flags import parse_non_negative_float
from stateplay_models.errors import UserError
from trainer.objectives.metric_names import is_reserved_name

SYNTAX = "FILE.py:function=WEIGHT or package.module:function=WEIGHT"


@dataclass(frozen=True)
class ExtraLossSpec:
    """One value of --extra_loss."""

    location: str  # the absolute path of a .py file, or a module's name
    function_name: str
    weight: float

    @property
    def is_file(self) -> bool:
        return self.location.endswith(".py")

    def __str__(self) -> str:
        return f"{self.location}:{self.function_name}={self.weight}"


def normalize_extra_loss(text: str) -> str:
    """Validate one value of the flag, and return it with an absolute path."""
    return str(_parse_spec(text))


def parse_extra_losses(values: Iterable[str]) -> list[ExtraLossSpec]:
    """Return the specs sorted by function name, so that the order of the flags cannot change the sum of the losses."""
    spec_by_name: dict[str, ExtraLossSpec] = {}
    for spec in map(_parse_spec, values):
        name = spec.function_name
        if name in spec_by_name:
            raise UserError(
                f"--extra_loss has two losses named {name}: {spec_by_name[name]} and {spec}. "
                "A loss is logged under its function's name, so remove or rename one."
            )
        spec_by_name[name] = spec
    return [spec_by_name[name] for name in sorted(spec_by_name)]


def _parse_spec(text: str) -> ExtraLossSpec:
    location, _, assignment = text.rpartition(":")
    function_name, _, weight_text = assignment.partition("=")
    if not location or not function_name.isidentifier():
        raise ArgumentTypeError(f"{text!r} is not {SYNTAX}")
    if not weight_text:
        raise ArgumentTypeError(f"{text!r} has no weight. Write {location}:{function_name}=WEIGHT")
    try:
        weight = parse_non_negative_float(weight_text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"the weight of {function_name} is invalid: {error}") from error
    if is_reserved_name(function_name):
        raise ArgumentTypeError(f"the name {function_name} collides with a logged metric. Rename the function")

    if location.endswith(".py"):
        location = str(Path(location).expanduser().absolute())
    elif not all(part.isidentifier() for part in location.split(".")):
        raise ArgumentTypeError(f"{location!r} is neither a .py file nor a module name. Write {SYNTAX}")
    return ExtraLossSpec(location, function_name, weight)
