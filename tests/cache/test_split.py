"""Which clips are held out: decided once, near the fraction, and with equal clips in one split."""

import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import remux_video, write_numbered_video, write_rows

from cache.format import LATENTS, TRAIN, VALIDATION, BackboneEntry, ClipEntry, EpisodeStart, Index, RecordingEntry, Row
from cache.game import SF3
from cache.migrations import derive_version_1_split
from cache.serialization import deserialize_index, serialize_index
from cache.spec import ClipSpec
from cache.split import compute_validation_share, decide_split, resize_split
from stateplay_models.errors import UserError

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=300)
SPEC = ClipSpec(32, 32, 9, 20.0, "crop", SF3)


def create_recording(session, clips, copy=0, group=None, stride=8, black=()):
    """Copies have other bytes and the same images. The clips in `black` are the same in every recording."""
    content_ids = ["black" if clip in black else f"{session}/{clip * stride}" for clip in range(clips)]
    entries = [ClipEntry(n * stride, "", 9, {LATENTS: Row("", 0, picture)}) for n, picture in enumerate(content_ids)]
    return RecordingEntry(f"{session}.{copy}.mp4", f"video {session}.{copy}", 0, "", group, [], "", entries)


def create_index(recordings, stride=8):
    return Index(SPEC, stride, {}, BackboneEntry("", "", {}, 0), False, recordings=list(recordings))


def select_clips(index, split):
    return {(entry.source, clip.start_frame) for entry, clip in index.list_clips() if clip.split == split}


def collect_transitions(index, split):
    """What a model would see, whichever copy it is in."""
    clips = [(entry.source.partition(".")[0], clip) for entry, clip in index.list_clips() if clip.split == split]
    steps = {
        (session, clip.start_frame + step) for session, clip in clips for step in range(8) if clip.content_id != "black"
    }
    return steps | {clip.content_id for _, clip in clips}


@deterministic
@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([None, None, "a", "b"]), st.booleans()), min_size=9, max_size=9
    ),
    st.lists(st.sets(st.tuples(st.integers(0, 8), st.integers(0, 2)), min_size=1), min_size=2, max_size=7),
    st.sampled_from([0.05, 0.2, 0.5]),
    st.sampled_from([3, 8, 12]),
)
def test_over_any_history_no_recording_changes_splits_and_no_validation_clip_was_trained_on(
    sessions, builds, fraction, stride
):
    index, sides, trained, held_out = None, {}, set(), set()
    for present in builds:
        recordings = [
            create_recording(session, clips, copy, group, stride, [0] * (has_loading_screen and clips > 2))
            for session, copy in sorted(present)
            for clips, group, has_loading_screen in [sessions[session]]
        ]
        index = decide_split(
            create_index(recordings, stride), index and deserialize_index(serialize_index(index).encode(), ""), fraction
        )
        for entry, clip in index.list_clips():
            assert sides.setdefault((entry.source.partition(".")[0], clip.start_frame), clip.split) == clip.split
        trained, held_out = (
            trained | collect_transitions(index, TRAIN),
            held_out | collect_transitions(index, VALIDATION),
        )
        assert trained and not trained & held_out


@deterministic
@given(st.lists(st.integers(1, 30), min_size=4, max_size=60), st.integers(4, 60), st.floats(0.02, 0.6))
def test_the_share_is_as_near_to_the_fraction_as_one_recording_allows(lengths, first, fraction):
    recordings = [create_recording(session, clips) for session, clips in enumerate(lengths)]
    index = decide_split(create_index(recordings), None, fraction)
    assert 0 < compute_validation_share(index) < 1
    assert abs(compute_validation_share(index) - fraction) * sum(lengths) <= max(lengths)
    before = decide_split(create_index(recordings[:first]), None, fraction)
    assert select_clips(before, VALIDATION) == select_clips(
        decide_split(create_index(recordings), before, fraction), VALIDATION
    ) & {(entry.source, clip.start_frame) for entry, clip in before.list_clips()}


@deterministic
@given(st.lists(st.integers(1, 20), min_size=1, max_size=30), st.floats(0.02, 0.6), st.just(0) | st.floats(0.001, 0.9))
def test_a_runs_own_fraction_holds_out_more_or_fewer_of_the_same_clips(lengths, cache_fraction, run_fraction):
    index = decide_split(
        create_index(create_recording(session, clips) for session, clips in enumerate(lengths)), None, cache_fraction
    )
    resized = resize_split(index, run_fraction)
    assert select_clips(index, VALIDATION) <= select_clips(resized, VALIDATION) or select_clips(
        resized, VALIDATION
    ) <= select_clips(index, VALIDATION)
    assert not collect_transitions(resized, TRAIN) & collect_transitions(resized, VALIDATION) and select_clips(
        resized, TRAIN
    )


@pytest.mark.parametrize("names", ["ab", "ba", "xy", "yx"])
def test_of_a_large_and_a_small_group_the_small_one_is_held_out(names):
    index = decide_split(
        create_index(create_recording(session, 2, group=names[session >= 18]) for session in range(20)), None, 0.05
    )
    assert {source for source, _ in select_clips(index, VALIDATION)} == {"18.0.mp4", "19.0.mp4"}


def test_groups_stay_whole_as_they_grow_and_a_single_one_says_nothing():
    recordings = [create_recording(session, 2, group=f"match {session % 50}") for session in range(200)]
    index = decide_split(create_index(recordings), decide_split(create_index(recordings[:70]), None, 0.2), 0.2)
    assert len({(entry.group, clip.split) for entry, clip in index.list_clips()}) == 50
    assert 0.15 < compute_validation_share(index) < 0.25
    single_group, ungrouped = (
        create_index(create_recording(session, 2, group=group) for session in range(60)) for group in ("a", None)
    )
    assert select_clips(decide_split(single_group, None, 0.1), VALIDATION) == select_clips(
        decide_split(ungrouped, None, 0.1), VALIDATION
    )


@pytest.mark.parametrize(
    "split", [lambda index: decide_split(index, None, 0.2), lambda index: derive_version_1_split(index, 0.2)]
)
def test_a_lone_recording_holds_out_its_end(split):
    index = split(replace(create_index([create_recording(0, 10, stride=4)]), stride=4))
    assert [clip.split for _, clip in index.list_clips()] == ["train"] * 7 + ["unused"] + ["held_out"] * 2


def get_splits(clips):
    return {record.source.rpartition("/")[2]: record.split for record in clips.records}


def test_a_remux_is_named_and_shares_its_originals_split_even_after_that_has_gone(build, video_directory):
    for number in range(4):
        remux_video(
            write_numbered_video(video_directory / f"{number}.mkv", 9, tag=number), video_directory / f"{number}.mp4"
        )
    before = get_splits(build(video_directory))
    assert sorted(before.values()) == [VALIDATION] * 2 + [TRAIN] * 6
    assert all(before[f"{number}.mkv"] == before[f"{number}.mp4"] for number in range(4))
    assert (
        f"2.mp4 is a copy of {video_directory / '2.mkv'}" in build.output
        and "not the 0.05 of --val_fraction" in build.output
    )

    held_out = next(name[0] for name, side in before.items() if side == VALIDATION)
    moved_video = shutil.move(video_directory / f"{held_out}.mkv", video_directory.parent)
    (video_directory / f"{held_out}.mp4").unlink()
    write_numbered_video(video_directory / "new.mp4", 9, tag=9)
    build(video_directory, "--prune")
    remux_video(moved_video, video_directory / "back.mov")
    assert get_splits(build(video_directory))["back.mov"] == VALIDATION


def test_split_and_weight_columns_are_honoured_and_move_nothing_without_resplit(build, video_directory):
    def write_metadata(*rows):
        return write_rows(video_directory / "metadata.csv", ["video", "split", "weight"], rows)

    for name in "abcd":
        write_numbered_video(video_directory / f"{name}.mp4", 9, tag=ord(name))
    rows = [["a.mp4", "train", 2.5], ["b.mp4", "Validation", ""], ["c.mp4", "test", 1], ["d.mp4", "", 0]]
    clips = build(write_metadata(*rows))
    assert [(r.split, r.weight) for r in clips.records] == [(TRAIN, 2.5), (VALIDATION, 1), (VALIDATION, 1), (TRAIN, 0)]
    assert "--resplit" in build.expect_failure(write_metadata(["a.mp4", "val", 1], *rows[1:]))
    assert get_splits(build(video_directory, "--resplit"))["a.mp4"] == VALIDATION and build.encoded_count == 0
    assert "column split, row 0 (line 2) is 'trian'" in build.expect_failure(
        write_metadata(["a.mp4", "trian", 1], *rows[1:])
    )
    assert "column weight, row 0 (line 2) is '-1'" in build.expect_failure(write_metadata(["a.mp4", "", -1], *rows[1:]))
    remux_video(video_directory / "b.mp4", video_directory / "b.mkv")
    assert "Give them the same split" in build.expect_failure(
        write_metadata(["a.mp4", "", 1], *rows[1:], ["b.mkv", "train", 1])
    )


def test_the_fraction_is_remembered_and_a_new_grouping_may_not_join_the_splits(build, video_directory):
    for number in range(8):
        write_numbered_video(video_directory / f"{number}.mp4", 9, tag=number)
    before = get_splits(build(video_directory, "--val_fraction", 0.5))
    assert list(before.values()).count(VALIDATION) == 4 and get_splits(build(video_directory)) == before
    joined = [next(name for name, side in before.items() if side == split) for split in (TRAIN, VALIDATION)]
    write_rows(
        video_directory / "metadata.csv", ["video", "group"], [[name, "one" * (name in joined)] for name in before]
    )
    assert "group one now joins" in build.expect_failure(video_directory)
    assert len({get_splits(build(video_directory, "--resplit"))[name] for name in joined}) == 1


def test_a_weight_that_may_have_a_thousands_separator_is_rejected(build, recordings):
    (recordings / "metadata.csv").write_text("video;weight\nrecording-000.mp4;1.200\nrecording-001.mp4;3\n")
    assert "thousands separator" in build.expect_failure(recordings)


def test_a_remux_keeps_its_split_at_another_stride(build, video_directory):
    for number in range(6):
        write_numbered_video(video_directory / f"{number}.mkv", 40, tag=number)
    before = get_splits(build(video_directory, "--val_fraction", 0.5))
    for name in before:
        remux_video(video_directory / name, video_directory / f"{name}.mp4", keep=False)
    assert get_splits(build(video_directory, "--prune", "--stride", 5)) == {
        f"{name}.mp4": side for name, side in before.items()
    }


def test_a_runs_smaller_fraction_trains_on_no_recording_that_is_stated_to_be_held_out():
    recordings = [
        create_recording(session, 2)._replace(stated_split=VALIDATION if session < 2 else TRAIN) for session in range(8)
    ]
    index = decide_split(create_index(recordings), None, 0.05)
    assert select_clips(resize_split(index, 0.1), VALIDATION) == select_clips(index, VALIDATION)


@pytest.mark.parametrize("episode_count", [2, 8])
def test_a_camera_keeps_its_validation_clips_after_the_other_is_removed(episode_count):
    def create_views(camera):
        return [
            create_recording(f"{camera}{episode}", 10, group=str(episode))._replace(
                episodes=(EpisodeStart(str(episode), 0),)
            )
            for episode in range(episode_count)
        ]

    with_both = decide_split(create_index(create_views("front") + create_views("wrist")), None, 0.25)
    expected = {clip for clip in select_clips(with_both, VALIDATION) if clip[0].startswith("wrist")}
    remaining = [view._replace(group=None, episodes=()) for view in create_views("wrist")]
    assert expected
    assert select_clips(decide_split(create_index(remaining), with_both, 0.25), VALIDATION) == expected


def test_a_new_group_may_not_join_the_splits_through_overwritten_files():
    previous = decide_split(create_index(create_recording(session, 2) for session in range(8)), None, 0.5)
    joined_sources = [min(select_clips(previous, split))[0] for split in (TRAIN, VALIDATION)]
    overwritten = [
        create_recording(f"new {session}", 2, group="one" if entry.source in joined_sources else None)._replace(
            source=entry.source
        )
        for session, entry in enumerate(previous.recordings)
    ]
    with pytest.raises(UserError, match="group one now joins"):
        decide_split(create_index(overwritten), previous, 0.5)
