import json

import pytest

from cache import open_cache
from cache.inspection import cli as inspect_cli
from stateplay_models.errors import UserError


def find_chunk_file(build, recording, field):
    root = json.loads((build.path / "zarr.json").read_bytes())["attributes"]
    array, row, _ = root["recordings"][recording]["clips"][1]["fields"][field]
    (path,) = (build.path / array).glob("c.*" if array.startswith("tables") else f"c.{row}.*")
    return path


def corrupt_file(path, corruption, other_path=None):
    content = bytearray(path.read_bytes())
    if corruption == "deleted":
        path.unlink()
    elif corruption == "truncated":
        path.write_bytes(content[:-1])
    elif corruption == "swapped":
        path.write_bytes(other_path.read_bytes())
    else:
        content[len(content) // 2] ^= 4
        path.write_bytes(content)


def list_corrupt_values(build, capsys):
    with pytest.raises(SystemExit):
        inspect_cli.main(["--cache", str(build.path), "--verify", "--json"])
    return [finding["what"] for finding in json.loads(capsys.readouterr().out)["damaged"]]


@pytest.mark.parametrize("corruption", ["deleted", "truncated", "swapped", "bit flipped"])
@pytest.mark.parametrize("field", ["input_latents", "clean_visual_tokens"])
def test_a_corrupt_chunk_is_an_error_is_listed_and_is_repaired(
    build, recordings, read_contents, capsys, field, corruption
):
    clips = build(recordings)
    before = read_contents(clips)
    corrupt_file(find_chunk_file(build, 1, field), corruption, other_path=find_chunk_file(build, 2, field))
    name = f"{field} of {recordings / 'recording-001.mp4'} at frame 8"
    with pytest.raises(UserError) as raised:
        clips[3]
    assert name in str(raised.value) and clips[2]
    assert list_corrupt_values(build, capsys) == [name]
    assert read_contents(build(recordings)) == read_contents(clips) == before
    assert build.encoded_count == (field == "input_latents")
    inspect_cli.main(["--cache", str(build.path), "--verify"])


@pytest.mark.parametrize("corruption", ["deleted", "truncated", "bit flipped"])
@pytest.mark.parametrize("array", ["tables/keyboard_action-*", "tables/state-*", "patch_embedding/weight"])
def test_corrupt_tables_and_weights_are_repaired_by_a_verifying_build(
    build, recordings, read_contents, array, corruption
):
    before = read_contents(build(recordings, "--visual_tokens", "derived"))
    corrupt_file(*build.path.glob(f"{array}/c.*"), corruption)
    with pytest.raises(UserError, match="cannot be read"):
        read_contents(open_cache(build.path))
    assert read_contents(build(recordings, "--verify")) == before and build.encoded_count == 0


def test_tokens_are_never_made_from_corrupt_latents(build, recordings, read_contents):
    before = read_contents(build(recordings, "--visual_tokens", "derived"))
    corrupt_file(find_chunk_file(build, 0, "input_latents"), "bit flipped")
    assert "Add --verify" in build.expect_failure(recordings, "--visual_tokens", "stored")
    assert read_contents(build(recordings, "--visual_tokens", "stored", "--verify")) == before


def test_a_lost_index_is_made_again_from_the_shards_that_match(build, recordings, read_contents):
    before = read_contents(build(recordings))
    corrupt_file(build.path / "zarr.json", "truncated")
    with pytest.raises(UserError, match=r"zarr\.json is corrupt"):
        open_cache(build.path)
    (build.path / "zarr.json").unlink()
    assert read_contents(build(recordings)) == before and build.encoded_count == 0
    (build.path / "zarr.json").unlink()
    assert build(recordings, "--fit", "pad") and build.encoded_count == 6


def test_an_index_that_still_parses_after_corruption_is_rejected(build, recordings):
    build(recordings)
    index = build.path / "zarr.json"
    index.write_bytes(index.read_bytes().replace(b'"start_frame":8', b'"start_frame":9', 1))
    with pytest.raises(UserError, match=r"zarr\.json is corrupt"):
        open_cache(build.path)


def test_a_newer_format_is_rejected(build, recordings):
    build(recordings)
    index = build.path / "zarr.json"
    index.write_bytes(index.read_bytes().replace(b'"format_version":2', b'"format_version":3'))
    with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
        open_cache(build.path)
    assert "format version 3" in build.expect_failure(recordings)
