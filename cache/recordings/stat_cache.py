"""A JSON file of values computed from input files, each valid while its file's stat signature is unchanged."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cache.io.atomic import write_text
from cache.io.input_file import InputFile


class StatCache:
    """Maps a namespace, such as "prompt", and a file name to a JSON value."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_dirty = False
        try:
            self._entries: dict[str, list[Any]] = json.loads(path.read_bytes())
        except FileNotFoundError, ValueError:  # every entry can be recomputed
            self._entries = {}

    def get_or_compute[Value](self, namespace: str, file: InputFile, compute: Callable[[], Value]) -> Value:
        """Return the cached value for `file`, or else store that of `compute`. Tuples may come back as lists."""
        stat_signature = file.get_stat_signature()
        value = self.get(namespace, file.name, stat_signature)
        if value is None:
            value = compute()
            self.put(namespace, file.name, stat_signature, value)
        return value

    def get(self, namespace: str, name: str, stat_signature: str) -> Any:
        """Return the cached value, or None if it is missing or stale."""
        cached_signature, value = self._entries.get(f"{namespace}:{name}", (None, None))
        return value if cached_signature == stat_signature else None

    def put(self, namespace: str, name: str, stat_signature: str, value: Any) -> None:
        self._entries[f"{namespace}:{name}"] = [stat_signature, value]
        self._is_dirty = True

    def save(self) -> None:
        if self._is_dirty:
            self._is_dirty = False
            entries = self._entries.copy()  # other threads may be adding entries
            write_text(self._path, json.dumps(entries))
