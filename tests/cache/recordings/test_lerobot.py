"""LeRobot data sets: names from their metadata, rows paired by episode, and one split for all views of an episode."""

import json
import tarfile
from collections import defaultdict

import pandas as pd
import pytest
from recordings import make_numbered_frame, read_frame_number, write_frames

from cache.recordings.sources import Sources

LENGTH = 9  # of an episode, and of a clip
X_FLAGS = ("--axes", "x:level")


def get_x(episode, row):
    return (episode * LENGTH + row) / 128


def make_rows(episodes, make_action=lambda x: [x]):
    rows = [(make_action(get_x(episode, row)), row, episode) for episode in episodes for row in range(LENGTH)]
    return pd.DataFrame(rows, columns=["action", "frame_index", "episode_index"])


def write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)


def write_episodes(path, episodes, camera_index):
    numbers = [episode * LENGTH + row for episode in episodes for row in range(LENGTH)]
    write_frames(path, [make_numbered_frame(number, camera_index) for number in numbers])


def write_info(root, names):
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps({"fps": 20, "features": {"action": {"names": names}}}))


def write_version_2(root, episode_count=1, camera_count=1, names=("x",), make_action=lambda x: [x]):
    for episode in range(episode_count):
        write_parquet(root / f"data/chunk-000/episode_{episode:06d}.parquet", make_rows([episode], make_action))
        for camera in range(camera_count):
            write_episodes(root / f"videos/chunk-000/camera{camera}/episode_{episode:06d}.mp4", [episode], camera)
    write_info(root, names)


def write_version_3(root, table_files, video_files_by_camera):
    """Each file is given as the list of its episodes."""
    metadata = defaultdict(dict)
    for file_index, episodes in enumerate(table_files):
        write_parquet(root / f"data/chunk-000/file-{file_index:03d}.parquet", make_rows(episodes))
        for episode in episodes:
            metadata[episode] = {"episode_index": episode, "length": LENGTH}
            metadata[episode] |= {"data/chunk_index": 0, "data/file_index": file_index}
    for camera, video_files in enumerate(video_files_by_camera):
        prefix = f"videos/camera{camera}"
        for file_index, episodes in enumerate(video_files):
            write_episodes(root / f"{prefix}/chunk-000/file-{file_index:03d}.mp4", episodes, camera)
            for position, episode in enumerate(episodes):
                metadata[episode] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": file_index}
                metadata[episode][f"{prefix}/from_timestamp"] = position * LENGTH / 20
    write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pd.DataFrame(metadata.values()))
    write_info(root, ["x"])


@pytest.fixture
def collect_splits(decode_images):
    """Return a function that returns the splits of each episode's clips."""

    def collect(clips):
        splits = defaultdict(set)
        for clip, record in zip(clips, clips.records, strict=True):
            splits[read_frame_number(decode_images(clip)[0]) // LENGTH].add(record.split)
        return list(splits.values())

    return collect


@pytest.mark.parametrize("names", [["gas", "x"], {"motors": ["gas", "x"]}, {"x": 1, "gas": 0}, [["gas", "x"]]])
def test_names_come_from_the_data_set(build, video_directory, names):
    write_version_2(video_directory, names=names, make_action=lambda x: [1, x])
    assert "names the actions gas, x" in build.expect_failure(video_directory)
    assert build(video_directory, *X_FLAGS).read_actions(0)[2].tolist() == [get_x(0, 2)]
    assert build(video_directory, "--axes", "x:level,gas:level").read_actions(0)[2].tolist() == [get_x(0, 2), 1]
    assert build(video_directory, "--axes", "a:level,b:level").read_actions(0)[2].tolist() == [1, get_x(0, 2)]
    assert "names the values of action" in build.expect_failure(video_directory, "--axes", "x:level,b:level")


@pytest.mark.parametrize("names", [["x"], None])
def test_an_action_of_one_value_may_be_a_plain_number(build, video_directory, names):
    write_version_2(video_directory, names=names, make_action=float)
    assert build(video_directory, *X_FLAGS).read_actions(0)[:, 0].tolist() == [get_x(0, row) for row in range(LENGTH)]


@pytest.mark.parametrize("in_archive", [False, True])
def test_videos_and_tables_that_are_split_at_other_episodes_pair(
    build, video_directory, tmp_path, decode_frame_numbers, in_archive
):
    write_version_3(video_directory, [[0, 1, 2], [3, 4]], [[[0], [1], [2, 3, 4]]])
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(video_directory, "data_set")
    clips = build(tmp_path / "shard.tar" if in_archive else video_directory, *X_FLAGS)
    assert len(clips) == 5
    for clip in clips:
        assert (clip["axis_action"][::4, 0] * 128).tolist() == decode_frame_numbers(clip)


def test_changed_episode_metadata_is_read_again_and_an_unlisted_episode_gives_no_clip(
    build, video_directory, decode_frame_numbers
):
    write_version_3(video_directory, [[0, 1, 2]], [[[0, 1, 2]]])
    assert len(build(video_directory, *X_FLAGS)) == 3
    path = video_directory / "meta/episodes/chunk-000/file-000.parquet"
    metadata = pd.read_parquet(path)
    metadata.drop(1).to_parquet(path)
    assert [decode_frame_numbers(clip)[0] for clip in build(video_directory)] == [0, 18]
    assert "do not cover 0.45 to 0.90 s" in build.output
    metadata.assign(length=8).to_parquet(path)
    assert "has 9 rows of episode 0" in build.expect_failure(video_directory)


@pytest.mark.parametrize(
    "video_files_by_camera",
    [
        None,
        [[range(6)]] * 4,
        [[range(6)], [range(2), range(2, 6)]],
        [[range(3), range(3, 6)], [[0], [1, 2, 3], [4, 5]]],
    ],
)
def test_the_views_of_an_episode_share_a_split(build, video_directory, collect_splits, video_files_by_camera):
    if video_files_by_camera:
        write_version_3(video_directory, [range(6)], video_files_by_camera)
    else:
        write_version_2(video_directory, episode_count=6, camera_count=2)
    clips = build(video_directory, *X_FLAGS, "--val_fraction", 0.1)
    splits = collect_splits(clips)
    assert all(len(episode_splits) == 1 for episode_splits in splits)
    assert 1 <= splits.count({"held_out"}) <= 2
    assert build(video_directory).records == clips.records


def test_a_rebuild_stops_training_on_other_views_of_a_held_out_episode(
    build, video_directory, collect_splits, monkeypatch
):
    write_version_2(video_directory, episode_count=5, camera_count=2)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("cache.builder.plan.RULES_VERSION", 2)
        earlier_release.setattr(Sources, "_group_views", lambda _: None)
        assert {"train", "held_out"} in collect_splits(build(video_directory, *X_FLAGS, "--val_fraction", 0.1))
    clips = build(video_directory)
    assert "show a held-out episode from another camera" in build.output
    assert sorted(map(sorted, collect_splits(clips))) == [["held_out", "unused"], *[["train"]] * 4]
    assert build(video_directory).records == clips.records
