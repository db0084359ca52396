import pytest
from recordings import write_numbered_video

from cache.clip_names import format_clip_name, resolve_clip, resolve_clips, split_clip_list
from stateplay_models.errors import UserError


@pytest.fixture
def videos(tmp_path):
    for tag, name in enumerate(["day 1/match.mp4", "day 2/match.mp4", "day 2/me@home, again.mp4"]):
        write_numbered_video(tmp_path / "videos" / name, 17, tag)
    return tmp_path / "videos"


def test_a_name_resolves_to_the_same_clip_after_the_cache_grows(build, videos):
    original = build(videos)
    names = [format_clip_name(record) for record in original.records]
    assert names[1] == f"{videos}/day 1/match.mp4@8"

    write_numbered_video(videos / "a.mp4", 17, tag=9)
    grown = build(videos)
    indices = resolve_clips(grown, [",".join(names)])
    assert indices == [2, 3, 4, 5, 6, 7]
    assert [grown.records[index].key for index in indices] == [record.key for record in original.records]


def test_indices_relative_paths_and_unique_suffixes_resolve(build, videos, monkeypatch):
    clips = build(videos)
    assert resolve_clips(clips, ["3", 0, "day 2/match.mp4@8", "me@home, again.mp4@0"]) == [3, 0, 4]
    monkeypatch.chdir(videos / "day 2")
    assert resolve_clips(clips, ["match.mp4@0", "../day 1/match.mp4@8"]) == [2, 1]


def test_an_unresolvable_reference_names_the_cause(build, videos):
    clips = build(videos)
    for reference, expected in {
        "match.mp4@0": "matches 2 recordings",
        "atch.mp4@0": "no clip of the recording",
        "/moved/match.mp4@0": "include .*day 1/match.mp4",
        "day 1/match.mp4@7": "nearest is day 1/match.mp4@8",
        "0,1": "Give one",
        "6": "out of range",
        "-1": "SOURCE@START_FRAME",
    }.items():
        with pytest.raises(UserError, match=expected):
            resolve_clip(clips, reference)


def test_a_list_splits_only_after_complete_references():
    assert split_clip_list("0, a,b.mp4@8,12,c@d.mp4@0") == ["0", "a,b.mp4@8", "12", "c@d.mp4@0"]
    for text in ("", "a.mp4", "0,a.mp4", "-1", "a.mp4@x"):
        with pytest.raises(UserError, match="SOURCE@START_FRAME"):
            split_clip_list(text)
