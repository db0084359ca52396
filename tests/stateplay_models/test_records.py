from dataclasses import dataclass
from typing import NamedTuple

import pytest

from stateplay_models.records import RecordFormat

FIELD_BY_KEY = {"start": "start_frame", "side": "split"}


@dataclass
class DataclassClip:
    start_frame: int
    split: str = "train"


class TupleClip(NamedTuple):
    start_frame: int
    split: str = "train"


@pytest.mark.parametrize("record_type", [DataclassClip, TupleClip])
def test_a_record_is_stored_under_its_keys_and_not_its_field_names(record_type):
    record_format = RecordFormat(record_type, FIELD_BY_KEY)
    assert record_format.serialize(record_type(8, "held_out")) == {"start": 8, "side": "held_out"}
    assert record_format.deserialize({"start": 8, "side": "held_out"}) == record_type(8, "held_out")
    assert record_format.deserialize({"start": 8}) == record_type(8, "train")


@pytest.mark.parametrize(("values", "cause"), [({"start": 8, "split": "held_out"}, "'split'"), ({}, "start_frame")])
def test_an_unknown_or_missing_key_is_refused(values, cause):
    with pytest.raises(TypeError, match=cause):
        RecordFormat(TupleClip, FIELD_BY_KEY).deserialize(values)


@pytest.mark.parametrize("field_by_key", [{"start": "start_frame"}, {"start": "start_frame", "side": "side"}])
def test_a_field_without_a_key_fails_on_import(field_by_key):
    with pytest.raises(TypeError, match="split"):
        RecordFormat(TupleClip, field_by_key)
