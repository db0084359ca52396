"""The serialized keys of the records in caches, tokenizers, checkpoints and states.

Keys are written out beside the fields that they fill, so renaming a field cannot change what an old file means.
"""

import inspect
from collections.abc import Mapping
from typing import Any


class RecordFormat[Record]:
    """Converts between a dataclass or named tuple and the JSON object that represents it in a file.

    A key that a file lacks gives the field's default, so a new field's default must be what older files mean.
    """

    def __init__(self, record_type: type[Record], field_by_key: Mapping[str, str]) -> None:
        field_names = set(inspect.signature(record_type).parameters)
        if sorted(field_by_key.values()) != sorted(field_names):
            mismatched = sorted(field_names.symmetric_difference(field_by_key.values()))
            raise TypeError(f"Each field of {record_type.__name__} needs exactly one serialized key: {mismatched}.")
        self.record_type = record_type
        self.field_by_key = dict(field_by_key)

    def serialize(self, record: Record) -> dict[str, Any]:
        """Return the fields by serialized key. Nested records are left for the caller to convert."""
        return {key: getattr(record, field_name) for key, field_name in self.field_by_key.items()}

    def deserialize(self, values: Mapping[str, Any]) -> Record:
        """Build a record from values by serialized key. An unknown or missing key raises TypeError."""
        fields = {}
        for key, value in values.items():
            if key not in self.field_by_key:
                raise TypeError(f"unknown key {key!r} in a {self.record_type.__name__} record")
            fields[self.field_by_key[key]] = value
        return self.record_type(**fields)
