"""A build replaces the wrong clips of an earlier release's cache, names them, and leaves correct ones as they are."""

from contextlib import contextmanager

import av
import numpy as np
import pandas as pd
import pytest
from av.stream import Disposition
from recordings import (
    BUTTONS,
    draw_random_buttons,
    list_starts,
    make_vpt_row,
    write_events,
    write_frames,
    write_json_lines,
    write_numbered_video,
    write_rows,
)

from cache import open_cache
from cache.builder import decode, scan
from cache.io.input_file import InputFile
from cache.recordings.coverage import Coverage
from cache.video.probe import probe_video
from cache.video.read import read_frames
from stateplay_models.errors import UserError

VIDEO_BOUNDS = [(0, "VIDEO_START", []), (0.85, "END", [])]


@pytest.fixture
def earlier_release(monkeypatch):
    """Return a context in which builds follow the rules of release 0.2.0."""

    def cover_everything(table, aligned, timeline, max_log_gap):
        return Coverage(np.zeros(len(timeline), int), "")

    def start_at_scene(scene, grid_starts, cached_starts, num_frames, stride):
        return range(scene.start, scene.stop - num_frames + 1, stride)

    probe_videos = scan.probe_videos

    def probe_without_stream_or_alpha(*arguments, **keywords):
        videos, skipped = probe_videos(*arguments, **keywords)
        for source, video in videos.items():
            videos[source] = video._replace(info=video.info._replace(stream_index=0, has_alpha=False))
        return videos, skipped

    @contextmanager
    def patch_rules():
        with monkeypatch.context() as patch:
            patch.setattr("cache.builder.plan.RULES_VERSION", 2)
            patch.setattr("cache.builder.plan.measure_coverage", cover_everything)
            patch.setattr("cache.builder.plan.choose_clip_starts", start_at_scene)
            patch.setattr("cache.recordings.event_logs._validate_devices", lambda *_: None)
            patch.setattr("cache.recordings.minecraft.MENU_MOUSE_SCALES", {})
            patch.setattr(scan, "probe_videos", probe_without_stream_or_alpha)
            yield

    return patch_rules


def test_clips_in_a_stall_are_named_and_left_out(build, video_directory, earlier_release, read_contents):
    flags = ("--buttons", "A", "--time_column", "t")
    for tag, ticks in enumerate([[*range(100), *range(200, 300)], range(300)]):
        write_numbered_video(video_directory / f"{tag}.mp4", 60, tag)
        write_rows(video_directory / f"{tag}.csv", ["t", "A"], [[tick / 100, tick // 30 % 2] for tick in ticks])
    with earlier_release():
        assert len(build(video_directory, *flags)) == 14
    clips = build(video_directory)
    assert "0.mp4: 3 cached clips, at frames 16, 24, 32, had wrong" in build.output
    assert "1.mp4" not in build.output and build.encoded_count == 0
    assert read_contents(clips) == read_contents(build.with_name("new")(video_directory, *flags))
    build(video_directory)
    assert "had wrong" not in build.output


def test_wrong_axes_are_named_and_replaced(build, video_directory, earlier_release):
    video = write_numbered_video(video_directory / "6.8/x.mp4", 17)
    rows = [make_vpt_row(dx=3) | {"isGuiOpen": row > 12} for row in range(17)]
    write_json_lines(video.with_suffix(".jsonl"), rows)
    with earlier_release():
        build(video_directory)
    assert build(video_directory)[1]["axis_action"][-1].tolist() == [6, 0]
    assert "x.mp4: 1 cached clips, at frames 8, had wrong" in build.output


def test_a_scale_that_mouse_positions_set_is_fitted_again(build, video_directory, earlier_release):
    for tag, move in enumerate([[5, 0], [32768, 32768]]):
        write_numbered_video(video_directory / f"{tag}/recording.mp4", 17, tag)
        moves = [(0.025 + frame / 20, "MOUSE_MOVE", move) for frame in range(16)]
        write_events(video_directory / f"{tag}/inputs.csv", [*VIDEO_BOUNDS, *moves])
    with earlier_release():
        assert build(video_directory).spec.game.axes[0].scale == 32800
    assert "its 2 cached clips were wrong, and are left out" in build.expect_failure(video_directory)
    clips = open_cache(build.path)
    assert len(clips) == 2
    assert [axis.scale for axis in clips.spec.game.axes] == [5, None]


def test_a_cache_with_only_wrong_clips_cannot_be_opened_until_a_build_succeeds(build, video_directory, earlier_release):
    write_numbered_video(video_directory / "recording.mp4", 17)
    moves = [(frame / 20, "MOUSE_MOVE", [32768, 32768]) for frame in range(16)]
    write_events(video_directory / "inputs.csv", [*VIDEO_BOUNDS, *moves, (0, "KEYBOARD", [87, True])])
    with earlier_release():
        build(video_directory)
    assert "has no JUMP" in build.expect_failure(video_directory, "--buttons", "JUMP")
    assert len(open_cache(build.path)) == 2
    assert "its 2 cached clips were wrong" in build.expect_failure(video_directory)
    with pytest.raises(UserError, match="build_cache"):
        open_cache(build.path)
    assert len(build(video_directory, "--axes", "")) == 2 and build.encoded_count == 0


@pytest.mark.parametrize("offset", [0, 2, -3])
def test_correct_clips_stay_as_they_are(build, video_directory, earlier_release, offset):
    write_numbered_video(video_directory / "x.mp4", 80)
    table = pd.DataFrame(draw_random_buttons(80, 0), columns=list(BUTTONS)).assign(frame_id=range(80))
    table.drop([20, 35]).to_csv(video_directory / "x.csv", index=False)
    with earlier_release():
        before = build(video_directory, "--buttons", ",".join(BUTTONS), "--action_offset", offset)
    assert build(video_directory).records == before.records
    assert "wrong" not in build.output and build.encoded_count == 0
    assert len(set(list_starts(build(video_directory, "--action_offset", offset + 1))) - set(list_starts(before))) <= 2


def test_a_table_that_is_missing_during_an_upgrade_costs_no_clip(build, recordings, earlier_release):
    with earlier_release():
        before = build(recordings)
    (recordings / "recording-001.csv").unlink()
    assert "wrong" not in build.expect_failure(recordings)
    assert open_cache(build.path).records == before.records


def mux_videos(path, first_video, default_video):
    with av.open(path, "w") as output, av.open(first_video) as first, av.open(default_video) as default:
        streams = [output.add_stream_from_template(source.streams.video[0]) for source in (first, default)]
        streams[1].disposition = Disposition.default
        for source, stream in zip((first, default), streams, strict=True):
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)


def test_clips_of_the_wrong_video_stream_are_named_and_replaced(
    build, video_directory, earlier_release, read_contents, monkeypatch
):
    webcam = InputFile.from_path(write_numbered_video(video_directory.parent / "webcam.mkv", 17, tag=1))
    gameplay = write_numbered_video(video_directory.parent / "gameplay.mkv", 17, tag=2)
    mux_videos(video_directory / "x.mkv", webcam.name, gameplay)
    with earlier_release(), monkeypatch.context() as patch:
        patch.setattr(decode, "read_frames", lambda file, info, *rest: read_frames(webcam, probe_video(webcam), *rest))
        build(video_directory)
    clips = build(video_directory)
    assert "x.mkv: 2 cached clips, at frames 0, 8, had wrong" in build.output
    assert build.encoded_count == 2
    assert read_contents(clips) == read_contents(build.with_name("new")(video_directory))
    assert clips.records[0].content_id == build.with_name("gameplay")(gameplay).records[0].content_id


def test_only_clips_that_compositing_changes_are_named(build, video_directory, earlier_release, read_contents):
    rgba = np.random.default_rng(0).integers(0, 256, (17, 32, 32, 4), np.uint8)
    rgba[..., 3] = 255
    for name, last_alpha in [("opaque.mov", 255), ("transparent.mov", 0)]:
        rgba[-1, ..., 3] = last_alpha
        frames = [av.VideoFrame.from_ndarray(image, "rgba") for image in rgba]
        write_frames(video_directory / name, frames, codec="png", pix_fmt="rgba")
    with earlier_release():
        build(video_directory)
    build(video_directory, "--dry_run")
    assert "transparent.mov: 2 cached clips, at frames 0, 8, may have transparent" in build.output
    assert "opaque.mov" not in build.output
    assert "wrong" not in build.output
    clips = build(video_directory)
    assert build.encoded_count == 2
    assert "transparent.mov: 1 cached clips, at frames 8, had wrong" in build.output
    assert build.output.count("had wrong") == 1
    assert read_contents(clips) == read_contents(build.with_name("new")(video_directory))


def test_the_split_survives_withdrawn_clips_and_an_interrupted_build(
    build, video_directory, earlier_release, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    moves = [(frame / 20, "MOUSE_MOVE", [32768, 32768]) for frame in range(16)]
    for tag in range(6):
        write_numbered_video(video_directory / f"{tag}/recording.mp4", 17, tag)
        write_events(video_directory / f"{tag}/inputs.csv", [*VIDEO_BOUNDS, *moves, (0, "KEYBOARD", [87, True])])
    with earlier_release():
        expected = [record.split for record in build(video_directory, "--val_fraction", 0.5).records]
    build.expect_failure(video_directory)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("cache.builder.run.publish_build", interrupt)
        build(video_directory, "--axes", "", "--val_fraction", 0.2)
    assert [record.split for record in build(video_directory).records] == expected


def test_a_scale_is_fitted_to_all_tables_when_a_later_build_rejects_a_recording(
    build, video_directory, earlier_release
):
    for tag, move in enumerate([[5, 0], [32768, 32768]]):
        write_numbered_video(video_directory / f"{tag}/recording.mp4", 17, tag)
        moves = [(0.025 + frame / 20, "MOUSE_MOVE", move) for frame in range(16)]
        write_events(video_directory / f"{tag}/inputs.csv", [*VIDEO_BOUNDS, *moves])
    rows = [[f"{tag}/recording.mp4", f"{tag}/inputs.csv"] for tag in range(2)]
    metadata = write_rows(video_directory / "metadata.csv", ["video", "action"], rows)
    with earlier_release():
        build(metadata)
    moved_table = (video_directory / "1/inputs.csv").rename(video_directory.parent / "inputs.csv")
    assert "keep the clips" in build.expect_failure(metadata)
    moved_table.rename(video_directory / "1/inputs.csv")
    assert [axis.scale for axis in build(metadata, "--skip_bad").spec.game.axes] == [5, None]
