import errno
import json
import os
import shutil
from types import SimpleNamespace

import filelock
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from recordings import GAME, draw_random_buttons, write_numbered_video, write_recordings, write_table

from cache import open_cache
from cache.builder import decode as decode_module
from cache.builder import encode as encode_module
from cache.builder import writer
from cache.format import LOCK_FILE
from cache.io.atomic import write_atomically
from stateplay_models.backbones.tiny import PixelEncoder, TinyBackbone
from stateplay_models.errors import UserError


@pytest.fixture
def paired_recordings(recordings):
    """The recordings, paired by name."""
    (recordings / "metadata.csv").unlink()
    return recordings


def fail_if_called(monkeypatch, target):
    monkeypatch.setattr(target, lambda *_, **__: pytest.fail(f"{target} was called"))


def list_chunks(build, array="input_latents"):
    return sorted(build.path.glob(f"shards/*/{array}/c.*"))


def test_of_ten_videos_one_added_and_one_overwritten_exactly_two_are_encoded(build, video_directory, read_contents):
    for number in range(10):
        write_numbered_video(video_directory / f"{number}.avi", 9, tag=number, codec="rawvideo")
    before = build(video_directory).records
    write_numbered_video(video_directory / "added.avi", 9, tag=10, codec="rawvideo")
    stat = (video_directory / "3.avi").stat()
    write_numbered_video(video_directory / "3.avi", 9, tag=11, codec="rawvideo")
    os.utime(
        video_directory / "3.avi", ns=(stat.st_atime_ns, stat.st_mtime_ns)
    )  # as `cp -p` would, and of the same size
    after = build(video_directory)
    assert build.encoded_count == 2 and read_contents(after) == read_contents(build.with_name("clean")(video_directory))
    assert [record.source for record in before if record not in after.records] == [str(video_directory / "3.avi")]


def test_a_rerun_takes_its_settings_from_the_cache_opens_nothing_and_writes_nothing(build, recordings, monkeypatch):
    build(recordings, "--stride", 4, "--fit", "pad", "--fps", 20, "--action_offset", 1, "--visual_tokens", "derived")
    before = build.take_snapshot()
    for target in ("av.open", "cache.builder.plan.read_table", "cache.builder.run.encode_work"):
        fail_if_called(monkeypatch, target)
    build.run("--videos", recordings)
    assert build.take_snapshot() == before


def test_edited_tables_prompts_and_games_never_rerun_the_codec(build, paired_recordings, monkeypatch, read_contents):
    previous = build(paired_recordings)
    before = read_contents(previous)
    fail_if_called(monkeypatch, "stateplay_models.backbones.tiny.TinyBackbone.load_encoder")
    buttons = draw_random_buttons(17, [0, 0])
    buttons[12] ^= 1
    write_table(paired_recordings / "recording-000.csv", buttons)
    (paired_recordings / "recording-002.txt").write_text("New.")
    (paired_recordings / "recording-001.mp4").touch()
    clips = build(paired_recordings)
    assert [a.key for a in clips.records] == [b.key for b in previous.records]
    changed = [a.digest != b.digest for a, b in zip(clips.records, previous.records, strict=True)]
    assert changed == [False, True, False, False, True, True]
    assert clips.read_actions(1).tolist() == buttons[8:].tolist()
    (paired_recordings / "game.json").write_text(json.dumps(GAME | {"buttons": ["JUMP"]}))
    assert build(paired_recordings).read_actions(1).tolist() == buttons[8:, 2:].tolist()
    assert read_contents(previous) == before


def test_moving_the_recordings_and_the_cache_changes_no_key_or_digest(build, recordings, tmp_path):
    before = [(record.key, record.digest) for record in build(recordings).records]
    moved = build.with_name("moved")
    build.path.rename(moved.path)
    clips = moved(shutil.move(recordings, tmp_path / "elsewhere"))
    assert [(record.key, record.digest) for record in clips.records] == before and moved.encoded_count == 0
    assert "elsewhere" in clips[0]["source"]


def test_a_copy_of_a_video_leaves_the_originals_keys_alone(build, paired_recordings):
    before = build(paired_recordings).records
    shutil.copy(paired_recordings / "recording-001.mp4", paired_recordings / "a-copy.mp4")
    records = build(paired_recordings).records
    assert records[2:] == before and len({record.key for record in records}) == 8 and build.encoded_count == 0
    (paired_recordings / "recording-001.mp4").unlink()
    assert "--prune" in build.expect_failure(paired_recordings)


def test_tokens_switch_between_stored_and_derived_without_the_codec(build, recordings, monkeypatch, read_contents):
    opened_stored = build(recordings)
    before = read_contents(opened_stored)
    embed = TinyBackbone().load_patch_embedding()
    clip = opened_stored[3]
    convolved = torch.nn.functional.conv3d(clip["input_latents"].float(), embed.weight, embed.bias, (1, 2, 2))
    torch.testing.assert_close(clip["clean_visual_tokens"], convolved.flatten(1).T.half(), atol=4e-3, rtol=0)
    fail_if_called(monkeypatch, "stateplay_models.backbones.tiny.TinyBackbone.load_encoder")
    opened_derived = build(recordings, "--visual_tokens", "derived")
    assert not opened_derived.tokens_stored and not list_chunks(build, "clean_visual_tokens")
    assert read_contents(opened_derived) == read_contents(opened_stored) == before
    stored_again = build(recordings, "--visual_tokens", "stored")
    assert stored_again.tokens_stored and len(list_chunks(build, "clean_visual_tokens")) == 6
    assert read_contents(stored_again) == read_contents(opened_derived) == read_contents(opened_stored) == before


def test_leaving_out_a_cached_recording_needs_prune_which_removes_it(build, paired_recordings, read_contents):
    previous = build(paired_recordings)
    kept = read_contents(previous)[2:]
    (paired_recordings / "recording-000.mp4").unlink()
    before = build.take_snapshot()
    assert "recording-000.mp4" in build.expect_failure(paired_recordings) and "--prune" in build.output
    assert build.take_snapshot() == before
    assert read_contents(build(paired_recordings, "--prune")) == kept
    assert len(list_chunks(build)) == len(list_chunks(build, "clean_visual_tokens")) == 4
    with pytest.raises(UserError, match=r"recording-000\.mp4 at frame 0 .* pruned"):
        previous[0]


def test_an_open_cache_keeps_its_clips_through_additions_and_overwrites(build, paired_recordings, read_contents):
    previous = build(paired_recordings)
    before = read_contents(previous)
    write_numbered_video(paired_recordings / "a.mp4", 9, tag=7)
    write_numbered_video(paired_recordings / "recording-001.mp4", 17, tag=8)
    assert len(build(paired_recordings)) == 7 and "2 replaced clips stay on disk" in build.output
    assert read_contents(previous) == before


def test_a_cached_recording_that_becomes_unreadable_loses_nothing(build, paired_recordings, read_contents):
    before = read_contents(build(paired_recordings))
    table = (paired_recordings / "recording-001.csv").read_text()
    (paired_recordings / "recording-001.csv").write_text(table.replace("LEFT", "LEFTT"))
    assert (
        "lacks the buttons LEFT" in build.expect_failure(paired_recordings)
        and read_contents(open_cache(build.path)) == before
    )
    assert len(build(paired_recordings, "--skip_bad", "--prune")) == 4
    (paired_recordings / "recording-001.csv").write_text(table)
    assert read_contents(build(paired_recordings)) == before and build.encoded_count == 0


@pytest.mark.parametrize("flag", ["--height 64", "--width 64", "--num_frames 5", "--fit pad", "--fps 10"])
def test_another_geometry_is_rejected_by_name(build, recordings, flag):
    build(recordings)
    before = build.take_snapshot()
    assert f"built with {flag.split()[0]} " in build.expect_failure(recordings, *flag.split())
    assert build.take_snapshot() == before


def test_a_directory_of_other_files_or_another_data_sets_cache_is_left_untouched(build, recordings, tmp_path):
    build(recordings)
    other = write_recordings(tmp_path / "other", 2, 9, seed=1)
    zarr_store = build.with_name("store")
    zarr_store.path.mkdir()
    (zarr_store.path / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    for target, cause in [
        (build, "leaves out"),
        (build.with_name("recordings"), "other files"),
        (zarr_store, "not a cache"),
    ]:
        before = target.take_snapshot()
        assert cause in target.expect_failure(other)
        assert target.take_snapshot() == before


def test_a_second_build_is_rejected_while_readers_continue(build, recordings):
    build(recordings)
    with filelock.FileLock(build.path / LOCK_FILE):
        assert "Another build is writing" in build.expect_failure(recordings)
        assert len(open_cache(build.path)) == 6


def test_a_build_deletes_the_temporary_files_of_a_killed_one(build, recordings):
    build(recordings)
    expected = build.take_snapshot()
    for path in expected:
        with write_atomically(path.with_name("unfinished")) as temporary_path:
            temporary_path.write_bytes(b"half")
        path.with_name("unfinished").rename(temporary_path)
    with filelock.FileLock(build.path / LOCK_FILE):
        build.expect_failure(recordings)
    build(recordings, "--dry_run")
    assert len(build.take_snapshot()) == 2 * len(expected)
    build(recordings)
    assert build.take_snapshot() == expected


def test_a_dry_run_and_a_rejected_build_write_nothing(build, video_directory):
    write_numbered_video(video_directory / "x.mp4", 201, size=(224, 384))
    build.run("--videos", video_directory, "--dry_run")
    expected = ("Clips:    2 ", "101 x 480 x 832 at 20 fps", "5.05 s a clip", "132.4 MB", "7.8 MB", "1% of the height")
    assert all(text in build.output for text in expected), build.output
    assert "1 + 4k" in build.expect_failure(video_directory, "--num_frames", 8)
    assert "multiple of 32" in build.expect_failure(video_directory, "--height", 48)
    assert "No recording" in build.expect_failure(video_directory, "--num_frames", 205)
    assert not build.path.exists()


def test_a_build_that_will_not_fit_stops_first_and_names_derived(build, recordings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    assert "--visual_tokens derived" in build.expect_failure(recordings) and not list_chunks(build)
    assert len(build(recordings, "--visual_tokens", "derived")) == 6


@pytest.mark.parametrize("writes", [0, 5, 12, 13, 15])
def test_a_build_that_fills_the_disk_resumes(build, recordings, monkeypatch, read_contents, writes):
    remaining_writes, write_chunk = iter(range(writes)), writer._write_chunk

    def write_until_full(*arguments):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_chunk(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_chunk", write_until_full)
        assert "is full" in build.expect_failure(recordings)
    with pytest.raises(UserError, match="has not finished"):
        open_cache(build.path)
    finished = len(list_chunks(build, "clean_visual_tokens"))
    assert read_contents(build(recordings)) == read_contents(build.with_name("clean")(recordings))
    assert build.encoded_count == 6 - finished


def test_work_inside_one_long_video_is_published_as_time_passes(build, video_directory, monkeypatch, read_contents):
    write_numbered_video(video_directory / "long.mp4", 161)
    encode, calls = PixelEncoder.encode, iter(range(13))

    def encode_until_stopped(encoder, frames):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return encode(encoder, frames)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(encode_module, "SHARD_SECONDS", -1)
        patch.setattr(PixelEncoder, "encode", encode_until_stopped)
        build(video_directory)
    assert len(list(build.path.glob("shards/*/"))) == 13
    assert (
        read_contents(build(video_directory)) == read_contents(build.with_name("clean")(video_directory))
        and build.encoded_count == 7
    )


@pytest.mark.parametrize("value", [float("nan"), -float("nan"), -float("inf"), 1e5])
def test_latents_that_are_not_finite_in_float16_fail_their_recording(build, video_directory, monkeypatch, value):
    write_numbered_video(video_directory / "good.mp4", 9)
    write_numbered_video(video_directory / "bad.mp4", 25, tag=8)
    encode = PixelEncoder.encode

    def encode_with_one_bad_clip(encoder, frames):
        latents = encode(encoder, frames)
        if frames[0, 28, 28, 0] > 128 and frames[0, 4, 28, 0] > 128:
            latents[5, 1, 0, 0] = value
        return latents

    monkeypatch.setattr(PixelEncoder, "encode", encode_with_one_bad_clip)
    assert "bad.mp4: the encoder gave non-finite" in build.expect_failure(video_directory, "--visual_tokens", "derived")
    assert [record.source for record in open_cache(build.path).records] == [str(video_directory / "good.mp4")]


def test_a_video_replaced_during_the_build_is_not_cached_under_its_old_digest(build, paired_recordings, monkeypatch):
    encode_work = encode_module.encode_work

    def replace_then_run(*arguments, **keywords):
        write_numbered_video(paired_recordings / "recording-001.mp4", 17, tag=9)
        return encode_work(*arguments, **keywords)

    monkeypatch.setattr("cache.builder.run.encode_work", replace_then_run)
    assert "recording-001.mp4: it changed during the build" in build.expect_failure(paired_recordings)
    assert len(list_chunks(build)) == 4


def test_decoding_stays_a_bounded_number_of_clips_ahead(build, video_directory, monkeypatch):
    write_numbered_video(video_directory / "long.mp4", 1201, options={"g": "16"})
    fit, encode, fitted, prefetched_counts = decode_module.fit_frames, PixelEncoder.encode, [], []
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setattr(decode_module, "fit_frames", lambda *arguments: fitted.append(1) or fit(*arguments))
    monkeypatch.setattr(
        PixelEncoder,
        "encode",
        lambda *a: prefetched_counts.append(len(fitted) * 4 / 33 - len(prefetched_counts)) or encode(*a),
    )
    assert len(build(video_directory)) == 150
    assert max(prefetched_counts) <= decode_module.MAX_QUEUED_CLIPS + 5 and len(fitted) <= 1201 * 1.05


EDITS = st.tuples(
    st.sampled_from(["video", "table", "prompt", "delete", "lose a chunk"]),
    st.integers(0, 2),
    st.integers(0, 2),
    st.sampled_from([(), ("--visual_tokens", "derived"), ("--visual_tokens", "stored"), ("--prune",)]),
)


@settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(EDITS, min_size=2, max_size=7))
def test_any_history_of_edits_ends_as_a_clean_build_would(build, video_directory, read_contents, edits):
    clean = build.with_name("clean")
    for path in (video_directory, build.path, clean.path):
        shutil.rmtree(path, ignore_errors=True)
    (write_recordings(video_directory, 3, 17) / "metadata.csv").unlink()
    write_numbered_video(video_directory / "stays.mp4", 9)
    build(video_directory)
    for edit, number, variant, flags in edits:
        video = video_directory / f"recording-00{number}.mp4"
        if edit == "video":
            write_numbered_video(video, 17, tag=variant)
        elif edit == "table":
            write_table(video.with_suffix(".csv"), draw_random_buttons(17, variant), state=bool(variant))
        elif edit == "prompt":
            video.with_suffix(".txt").write_text("x" * variant)
        elif edit == "delete":
            video.unlink(missing_ok=True)
            assume(any(video_directory.glob("recording-*.mp4")))  # tables that match no video at all are an error
        else:
            sorted(build.path.rglob("c.*"))[3 * number - variant].unlink()
        clips = build(video_directory, *flags, *["--prune"] * (edit == "delete"))
    actual, expected = (
        [(record.digest, values) for record, values in read_contents(c)] for c in (clips, clean(video_directory))
    )
    assert actual == expected and len({record.key for record in clips.records}) == len(clips)
