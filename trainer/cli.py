"""`python -m trainer`. No large library is imported until the command line has been parsed."""

import sys
from collections.abc import Sequence

from cache.runtime.flags import parse_command_line, run_command
from stateplay_models.errors import UserError, report_user_errors
from trainer.config.modes import DEFAULT_MODE, MODE_BY_COMMAND, MODES, Mode
from trainer.config.request import RunRequest, create_request
from trainer.config.settings import Settings
from trainer.config.validation import validate_request
from trainer.evaluation.settings import EvaluateSettings
from trainer.inference.settings import CheckSettings, SampleSettings
from trainer.parts import DIT, LORA, Part
from trainer.play.settings import PlaySettings
lazy from trainer.run import run_training

# The commands that do not train, each with its settings class and its "module:function".
TOOLS: dict[str, tuple[type, str]] = {
    "sample": (SampleSettings, "trainer.inference.sample:sample"),
    "play": (PlaySettings, "trainer.play.command:play"),
    "evaluate": (EvaluateSettings, "trainer.evaluation.command:evaluate"),
    "check": (CheckSettings, "trainer.inference.check:check"),
}


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        argv = sys.argv[1:]
    if argv and argv[0] in TOOLS:
        settings_class, function_name = TOOLS[argv[0]]
        run_command(settings_class, function_name, argv[1:], f"python -m trainer {argv[0]}")
        return
    with report_user_errors():
        request = parse_request(argv)  # before `run_training` is looked up, which imports torch
        run_training(request)


def parse_request(argv: Sequence[str]) -> RunRequest:
    """Parse and validate the command line of a training run."""
    has_command = bool(argv) and not argv[0].startswith("-")
    if has_command:
        mode = _get_mode(argv[0])
        program = f"python -m trainer {mode.command}"
        command_line = parse_command_line(Settings, argv[1:], program, mode.summary, _list_unavailable_parts(mode))
    else:
        mode = None
        command_line = parse_command_line(Settings, argv, "python -m trainer COMMAND", _describe_commands())
    request = create_request(mode, command_line)
    validate_request(request)
    return request


def _get_mode(command: str) -> Mode:
    if command not in MODE_BY_COMMAND:
        raise UserError(f"There is no command {command!r}. The commands are {', '.join([*MODE_BY_COMMAND, *TOOLS])}.")
    return MODE_BY_COMMAND[command]


def _list_unavailable_parts(mode: Mode) -> list[Part]:
    available_parts = mode.parts | {LORA} if DIT in mode.parts else mode.parts
    return [part for part in Part if part not in available_parts]


def _describe_commands() -> str:
    lines = ["commands:"]
    lines += [f"  {mode.command:12} {mode.summary}" for mode in MODES]
    lines += [f"  {command:12} {settings_class.__doc__}" for command, (settings_class, _) in TOOLS.items()]
    lines += ["", f"Without one, the mode is --train_mode or {DEFAULT_MODE.command}."]
    return "\n".join(lines)
