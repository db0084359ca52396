"""Command-line flags. A command declares them as the fields of a frozen dataclass, and argparse parses them.

Importing this module loads no large library, so --help is fast.
"""

import argparse
import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from cache.runtime.config_file import ConfigFile, read_config_file
from stateplay_models.errors import UserError, report_user_errors

Parser = Callable[[str], Any]
NO_DEFAULT: Any = object()
_DEFAULTS_OMITTED_FROM_HELP = (NO_DEFAULT, None, "", (), 0)


@dataclass(frozen=True)
class Flag:
    parse: Parser | None  # None for a setting that has no command-line flag
    help: str
    default: Any = NO_DEFAULT  # without one, the user or the training mode must supply a value
    required_part: Any = None  # the `Part` of a run that the flag affects; a run without that part rejects the flag
    may_change_on_resume: bool = False
    alias: str | None = None
    is_repeatable: bool = False  # takes several arguments, and may be repeated
    bare_value: str | None = None  # the value that the flag has without an argument
    replaces: str | None = None  # a flag whose value in --config is ignored if this one is on the command line


def flag(*args: Any, **kwargs: Any) -> Any:
    """Return a dataclass field that is described by `Flag(*args, **kwargs)`."""
    option = Flag(*args, **kwargs)
    default = MISSING if option.default is NO_DEFAULT else option.default
    return field(default=default, metadata={"flag": option})


runtime_flag = partial(flag, may_change_on_resume=True)


def get_flags(settings: Any) -> dict[str, Flag]:
    """Return the flags of a settings class or instance, by name."""
    return {setting.name: setting.metadata["flag"] for setting in fields(settings) if setting.metadata}


def format_flag(value: Any) -> str:
    """Format a flag's value as it is written on the command line."""
    if value is None:
        return "unset"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)) or "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def run_command[Settings](
    settings: type[Settings],
    function: Callable[[Settings], Any] | str,
    argv: Sequence[str] | None,
    prog: str | None = None,
) -> None:
    """Parse `argv` into `settings`, and call `function` with them.

    `function` may be a "module:name" string, which is imported only after the flags have been validated.
    """
    with report_user_errors():
        overrides = parse_flags(settings, argv, prog, inspect.getdoc(settings))
        for name, option in get_flags(settings).items():
            if option.default is NO_DEFAULT and name not in overrides:
                raise UserError(f"--{name} is required. {option.help}")
        parsed_settings = settings(**overrides)
        command = pkgutil.resolve_name(function) if isinstance(function, str) else function
        command(parsed_settings)


def parse_flags(
    settings: type, argv: Sequence[str] | None, prog: str | None, description: str | None
) -> dict[str, Any]:
    """Return the values, by flag name, that are set on the command line or in its --config file."""
    command_line = parse_command_line(settings, argv, prog, description)
    config_path = command_line.pop("config", None)
    if config_path is None:
        return command_line
    config_file = read_config_file(Path(config_path))
    return parse_config_values(settings, config_file, command_line) | command_line


def parse_command_line(
    settings: type,
    argv: Sequence[str] | None,
    prog: str | None,
    description: str | None,
    hidden_parts: Sequence[Any] = (),
) -> dict[str, Any]:
    """Return the values in `argv` by flag name, including "config". --help omits the flags of `hidden_parts`."""
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [--flag X ...]",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        type=parse_path,
        action=_StoreOnce,
        metavar="FILE",
        help="A YAML file of flags, or a run's config.json. The command line overrides it.",
    )
    for name, option in get_flags(settings).items():
        if option.parse:
            _add_argument(parser, name, option, is_hidden=option.required_part in hidden_parts)
    return vars(parser.parse_args(argv))


def parse_config_values(settings: type, config_file: ConfigFile, command_line: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's values by flag name, without those that `command_line` overrides or replaces."""
    options = get_flags(settings)
    name_by_spelling = {name: name for name, option in options.items() if option.parse}
    name_by_spelling |= {option.alias: name for name, option in options.items() if option.alias}
    replaced_names = {options[name].replaces for name, value in command_line.items() if value}

    values = {}
    for name, arguments in config_file.get_arguments(name_by_spelling).items():
        try:
            value = _parse_arguments(options[name], arguments)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise UserError(f"{config_file.path}: {name}: {error}.") from error
        if name not in command_line and name not in replaced_names:
            values[name] = value
    return values


def parse_values(settings: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate keyword arguments with the parsers of the flags of the same names. None leaves a value unset."""
    parsers = {name: option.parse for name, option in get_flags(settings).items() if option.parse}
    parsed_values = {}
    for name, value in values.items():
        if name not in parsers:
            raise UserError(f"There is no option {name}. The options are {', '.join(parsers)}.")
        if value is None:
            continue
        try:
            parsed_values[name] = parsers[name](format_flag(value))
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise UserError(f"{name}: {error}.") from error
    return parsed_values


def _add_argument(parser: argparse.ArgumentParser, name: str, option: Flag, is_hidden: bool) -> None:
    spellings = [f"--{spelling}" for spelling in (name, option.alias) if spelling]
    help_text = option.help
    if option.default not in _DEFAULTS_OMITTED_FROM_HELP:
        help_text += f" Default: {format_flag(option.default)}."
    help_text = argparse.SUPPRESS if is_hidden else help_text.replace("%", "%%")

    bare_value = "true" if option.parse in (parse_boolean, parse_auto_or_boolean) else option.bare_value
    behavior: dict[str, Any] = {"action": _StoreOnce}
    if option.is_repeatable:
        behavior = {"action": "extend", "nargs": "+"}
    elif bare_value:
        behavior |= {"nargs": "?", "const": bare_value}
    assert option.parse
    parser.add_argument(*spellings, type=option.parse, help=help_text, metavar="X", **behavior)


def _parse_arguments(option: Flag, arguments: list[str]) -> Any:
    assert option.parse
    if option.is_repeatable:
        return [option.parse(argument) for argument in arguments]
    return option.parse(",".join(arguments))


class _StoreOnce(argparse.Action):
    """Rejects a flag that is repeated with another value. By default, argparse silently keeps the last one."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        previous = getattr(namespace, self.dest, values)
        if previous != values:
            remedy = "Join the values with commas." if isinstance(values, tuple) else "It takes one value."
            parser.error(f"{flag} is given twice, as {format_flag(previous)} and {format_flag(values)}. {remedy}")
        setattr(namespace, self.dest, values)


# Parsers of single values


def _create_number_parser(
    number_type: type, is_valid: Callable[[float], bool], expected: str, maximum: float = 1e9
) -> Parser:
    def parse_number(text: str) -> Any:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan  # fails every comparison in `is_valid`
        if not is_valid(value):
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not {expected}")
        if value > maximum:
            raise argparse.ArgumentTypeError(f"{text!r:.40} is above the limit of {maximum:,.0f}")
        return value

    return parse_number


def create_int_parser(maximum: int, minimum: int = 1) -> Parser:
    """Return a parser of the integers from `minimum` to `maximum`."""
    return _create_number_parser(int, lambda value: value >= minimum, f"a whole number of {minimum} or more", maximum)


def create_positive_float_parser(maximum: float) -> Parser:
    """Return a parser of the floats above 0 and up to `maximum`."""
    return _create_number_parser(float, lambda value: value > 0, "a number above 0", maximum)


def create_choice_parser(*choices: str) -> Parser:
    """Return a parser that accepts `choices` in any letter case."""

    def parse_choice(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse_choice


parse_positive_int = create_int_parser(10**9)
parse_non_negative_int = create_int_parser(2**63 - 1, minimum=0)
parse_non_negative_float = _create_number_parser(float, lambda value: value >= 0, "a number of 0 or more", 1e6)
parse_probability = _create_number_parser(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
parse_fraction = _create_number_parser(
    float, lambda value: 0 <= value < 1, "a number from 0 up to, but not including, 1"
)
parse_auto_or_boolean = create_choice_parser("auto", "true", "false")


def parse_boolean(text: str) -> bool:
    return create_choice_parser("true", "false")(text) == "true"


def parse_names(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def parse_positive_ints(text: str) -> tuple[int, ...]:
    return tuple(map(parse_positive_int, parse_names(text)))


def parse_indices(text: str) -> tuple[int, ...]:
    """Parse comma-separated indices, and drop duplicates."""
    return tuple(dict.fromkeys(map(parse_non_negative_int, text.split(","))))


def parse_floats(text: str) -> tuple[float, ...]:
    return tuple(map(float, parse_names(text)))


def parse_path(text: str) -> str:
    """Return the absolute path."""
    return str(Path(text).expanduser().resolve())


def parse_location(text: str) -> str:
    """Accept a directory or a URL unchanged."""
    return text


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device: str = runtime_flag(
        create_choice_parser("auto", "cuda", "cpu"),
        "auto, cuda or cpu. Full-size Wan needs a GPU unless this is cpu.",
        "auto",
    )
