"""The keys, list orders and fingerprints in a cache's files. Existing caches depend on every literal value here."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from cache.builder.plan import compute_frames_id
from cache.format import (
    LATENTS,
    TRAIN,
    VALIDATION,
    ArrayEntry,
    BackboneEntry,
    ClipEntry,
    ClipSplit,
    EpisodeStart,
    Index,
    RecordingEntry,
    Row,
    SkippedRecording,
    SplitRecord,
    VideoSplit,
    get_prompt_path,
)
from cache.game import Game
from cache.migrations import compute_version_1_digest
from cache.serialization import deserialize_index, serialize_index
from cache.spec import ClipSpec

GAME_JSON = {
    "name": "g",
    "buttons": ["A"],
    "state": [{"name": "hp", "min": 0.0, "max": 9.0, "aliases": []}],
    "prompt": "p",
    "action_hold_window": None,
    "axes": [{"name": "dx", "kind": "delta", "scale": 2.0}],
}
SPEC = ClipSpec(
    height=32,
    width=64,
    num_frames=9,
    fps=20.0,
    fit="pad",
    game=Game.from_json(GAME_JSON),
    resampled=True,
    action_offset=-1,
    time_column="t",
)
CLIP = ClipEntry(
    start_frame=8,
    frames_id="video-frames",
    table_rows=9,
    fields={LATENTS: Row(array_path="shards/s/input_latents", row_index=3, digest="d1")},
    split=VALIDATION,
    scene_start=4,
)
RECORDING = RecordingEntry(
    source="a.mp4",
    digest="video",
    copy_index=1,
    prompt="p",
    group="match",
    missing_state_columns=["hp"],
    inputs_fingerprint="i",
    clips=[CLIP],
    stated_split=VALIDATION,
    weight=2.5,
    note="n",
    rules_version=3,
    stream_digest="packets",
    episodes=(EpisodeStart(name="e", start_frame=7),),
)
INDEX = Index(
    spec=SPEC,
    stride=8,
    game_flags={"max_log_gap": 1.5},
    backbone=BackboneEntry(name="tiny", location="here", digests={"vae": "v"}, token_width=256),
    tokens_stored=False,
    is_complete=True,
    patch_embedding={"bias": ArrayEntry(array_path="patch_embedding/bias", shape=[256], dtype="float32", digest="d2")},
    prompts={"p": ArrayEntry(array_path="prompts/x", shape=[2, 32], dtype="float16", digest="d3")},
    recordings=[RECORDING],
    skipped=[SkippedRecording(source="b.mp4", cause="short", too_short=True)],
    split=SplitRecord(
        fraction=0.25,
        videos={"video": VideoSplit(boundary=0, source="a.mp4", groups=["match"], stream_digest="packets")},
        retired_clips={"gone": ClipSplit(split=TRAIN, video_boundary=16)},
    ),
)
DOCUMENT = (
    '{"zarr_format":3,"node_type":"group","attributes":{"format":"stateplay-cache","format_version":2,"complete":true,'
    '"spec":{"height":32,"width":64,"num_frames":9,"fps":20.0,"fit":"pad",'
    '"game":{"name":"g","buttons":["A"],"state":[{"name":"hp","min":0.0,"max":9.0,"aliases":[]}],"prompt":"p",'
    '"action_hold_window":null,"axes":[{"name":"dx","kind":"delta","scale":2.0}]},'
    '"resampled":true,"action_offset":-1,"time_column":"t"},'
    '"stride":8,"game_flags":{"max_log_gap":1.5},'
    '"backbone":{"name":"tiny","location":"here","digests":{"vae":"v"},"token_width":256},"tokens_stored":false,'
    '"patch_embedding":{"bias":{"array":"patch_embedding/bias","shape":[256],"dtype":"float32","digest":"d2"}},'
    '"prompts":{"p":{"array":"prompts/x","shape":[2,32],"dtype":"float16","digest":"d3"}},'
    '"recordings":[{"source":"a.mp4","digest":"video","copy":1,"prompt":"p","group":"match",'
    '"missing_state_columns":["hp"],"inputs":"i",'
    '"clips":[{"start_frame":8,"frames_id":"video-frames","table_rows":9,'
    '"fields":{"input_latents":["shards/s/input_latents",3,"d1"]},"side":"held_out","scene_start":4}],'
    '"split":"held_out","weight":2.5,"note":"n","rules":3,"stream":"packets","episodes":[["e",7]]}],'
    '"skipped":[{"source":"b.mp4","cause":"short","too_short":true}],'
    '"split":{"fraction":0.25,"videos":{"video":{"held_from":0,"source":"a.mp4","groups":["match"],"stream":"packets"}},'
    '"retired":{"gone":["train",16]}},"digest":"1281dfc332ce660abc68fc754f05c3d5"}}'
)


def test_the_index_is_written_and_read_with_these_bytes():
    assert serialize_index(INDEX) == DOCUMENT
    assert deserialize_index(DOCUMENT.encode(), "cache") == INDEX


def test_fingerprints_have_these_values():
    assert INDEX.encoder_fingerprint == "e16e5ce495ebe5b507d8a513eae58edf"
    assert get_prompt_path("p") == "prompts/a2a674932e0619c674066e16a31511f3"
    assert get_prompt_path("é") == "prompts/baf7cadac953cc885fb7784879d15eb7"
    assert compute_version_1_digest(RECORDING, CLIP) == "8df89df200ef0c3da839534a0acf3f29"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "video-91cd5cc6b708f3b8"),
        ({"assumes_bt709": True}, "video-582514d88f1ebd0a"),
        ({"pixel_aspect": 1.5}, "video-409ffe1f97eea6bd"),
        ({"stream_index": 1}, "video-4c95054b460b11ee"),
        ({"has_alpha": True}, "video-d2c3dcb9efbd6f4c"),
    ],
)
def test_frames_ids_have_these_values(overrides, expected):
    defaults = {"digest": "video", "pixel_aspect": 1.0, "assumes_bt709": False, "stream_index": 0, "has_alpha": False}
    info = SimpleNamespace(**defaults | overrides)
    assert compute_frames_id(info, np.arange(9), SPEC) == expected


def test_a_build_writes_these_attributes(build, recordings):
    def read_attributes(pattern):
        (directory,) = build.path.glob(pattern)
        return json.loads((directory / "zarr.json").read_bytes())["attributes"]

    build(recordings, "--state_columns", "hp", "--state_norm_max", 1000, "--action_hold_window", 1, "--max_log_gap", 2)
    assert list(read_attributes("shards/*/input_latents")) == ["digests", "encoder", "frames_ids"]
    assert list(read_attributes("shards/*/clean_visual_tokens")) == ["digests"]
    assert list(read_attributes("tables/keyboard_action-*")) == ["digest"]
    assert list(read_attributes("patch_embedding/weight")) == ["origin", "digest"]
    index = json.loads((build.path / "zarr.json").read_bytes())["attributes"]
    assert list(index["game_flags"]) == ["state_columns", "state_norm_max", "action_hold_window", "max_log_gap"]
    assert "episodes" not in index["recordings"][0]
