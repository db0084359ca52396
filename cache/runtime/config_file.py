"""Reading --config: a YAML or JSON file of flags, or the config.json that a run wrote."""

import difflib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import yaml

from cache.io.input_file import MAX_PROMPT_BYTES, InputFile
from cache.runtime.run_config import FORMAT_VERSION_KEY, relocate_run_config
from stateplay_models.errors import UserError


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    content: dict[str, Any]

    @property
    def is_run_config(self) -> bool:
        return FORMAT_VERSION_KEY in self.content

    def get_arguments(self, name_by_spelling: Mapping[str, str]) -> dict[str, list[str]]:
        """Return each flag's values as command-line arguments, by flag name."""
        arguments: dict[str, list[str]] = {}
        for key, value in self.content.items():
            # A run's config.json also lists unset flags, and values that no flag sets.
            if self.is_run_config and (key not in name_by_spelling or value == ""):
                continue
            name = name_by_spelling.get(key.lstrip("-"))
            if name is None:
                matches = difflib.get_close_matches(key, name_by_spelling, n=1)
                suggestion = f" Did you mean {matches[0]}?" if matches else ""
                raise UserError(f"{self.path}: there is no flag {key}.{suggestion}")
            if isinstance(value, dict) or name in arguments:
                raise _create_duplicate_key_error(self.path, key)
            if isinstance(value, list):
                arguments[name] = [str(item) for item in value]
            elif value is not None:
                arguments[name] = [str(value)]
        return arguments


def read_config_file(path: Path) -> ConfigFile:
    file = InputFile.from_path(path)
    text = file.read_text(MAX_PROMPT_BYTES)
    is_json = file.suffix == ".json"
    content = file.parse_json(text) if is_json else _parse_yaml(text, path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must map flags to values, with lines such as `learning_rate: 5e-5`.")
    if is_json:
        _check_unique_keys(text, path)
    if FORMAT_VERSION_KEY in content:
        content = relocate_run_config(content, path.parent)
    return ConfigFile(path, content)


def _check_unique_keys(json_text: str, path: Path) -> None:
    key_counts = Counter(key for key, _ in json.loads(json_text, object_pairs_hook=list))
    for key, key_count in key_counts.items():
        if key_count > 1:
            raise _create_duplicate_key_error(path, key)


def _create_duplicate_key_error(path: Path, key: str) -> UserError:
    return UserError(f"{path}: {key} must be given once, with one value or a list.")


def _parse_yaml(text: str, path: Path) -> dict[str, list[str] | None] | None:
    """Return the strings of each key, or None if the document is not a mapping.

    Scalars stay strings for the flags' parsers, because YAML 1.1 reads 010 as 8 and 5e-5 as a string.
    """
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode):
        return None

    values: dict[str, list[str] | None] = {}
    for key_node, value_node in root.value:
        item_nodes = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
        is_flat = all(isinstance(node, yaml.ScalarNode) for node in (key_node, *item_nodes))
        if not is_flat or key_node.value in values:
            line_number = key_node.start_mark.line + 1
            raise UserError(f"{path}, line {line_number}: give each flag once, with one value or a list.")
        is_null = value_node.tag.endswith(":null")
        values[key_node.value] = None if is_null else [node.value for node in item_nodes]
    return values
