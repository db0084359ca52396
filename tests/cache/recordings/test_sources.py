import gzip
import io
import json
import tarfile
import unicodedata
from pathlib import Path

import pytest
import webdataset
from recordings import GAME, draw_random_buttons, write_numbered_video, write_rows, write_table

from cache import open_cache

PROMPTS = ["NA", 'He said "go", then\nleft; 完', "=1+1", "007", ""]
CACHED_PROMPTS = [*PROMPTS[:-1], GAME["prompt"]]


def list_digests(clips):
    return [record.digest for record in clips.records]


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, file in files.items():
            archive.add(file, name)
    return path


@pytest.mark.parametrize("kind", ["csv", "excel.csv", "json", "jsonl"])
def test_a_metadata_file_keeps_prompts_and_groups_as_text(build, video_directory, kind):
    rows = []
    for number, prompt in enumerate(PROMPTS):
        write_numbered_video(video_directory / "clips" / f"{number}.mp4", 9)
        write_table(video_directory / "clips" / f"{number}.csv", draw_random_buttons(9, number))
        rows.append({"video": f"clips\\{number}.mp4", "action": f"clips/{number}.csv", "prompt": prompt, "group": "01"})
    (video_directory / "game.json").write_text(json.dumps(GAME), encoding="utf-8-sig")
    path = video_directory / f"list.{kind}"
    if kind == "csv":
        write_rows(path, rows[0], [row.values() for row in rows])
    elif kind == "excel.csv":
        lines = [";".join('"' + cell.replace('"', '""') + '"' for cell in row.values()) for row in rows]
        text = "\n".join(["My matches;;;", "Video;Action;Prompt;Group", *lines, ";;;"])
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    else:
        path.write_text(json.dumps(rows, indent=1) if kind == "json" else "\n".join(map(json.dumps, rows)))
    clips = build(path)
    assert [(record.prompt, record.group) for record in clips.records] == [(prompt, "01") for prompt in CACHED_PROMPTS]
    assert [clips.read_actions(n).tolist() for n in range(5)] == [draw_random_buttons(9, n).tolist() for n in range(5)]
    assert len({record.key for record in clips.records}) == 5 and build.encoded_count == 1


def test_an_unquoted_comma_in_a_prompt_is_an_error(build, recordings):
    (recordings / "metadata.csv").write_text("video,prompt\nrecording-000.mp4,left, then right\n")
    assert "line 2: 3 cells under 2 column names" in build.expect_failure(recordings)


def test_files_that_a_metadata_file_names_but_do_not_exist_are_listed(build, recordings):
    (recordings / "recording-000.mp4").unlink()
    (recordings / "recording-001.csv").unlink()
    message = build.expect_failure(recordings)
    assert "recording-000.mp4 does not exist" in message and "recording-001.csv does not exist" in message
    assert len(open_cache(build.path)) == 2


@pytest.mark.parametrize("argument_kind", ["directory", "file", "glob", "shell"])
def test_awkward_names_pair_with_their_table_and_prompt(build, video_directory, argument_kind):
    directory = video_directory / "Set [1] {a,b} 对战"
    video = write_numbered_video(directory / "Match v1.2 [final] 100%d 第一.MP4", 9)
    write_numbered_video(directory / "Match v1.mp4", 9, tag=1)
    write_table(video.with_suffix(".CSV"), draw_random_buttons(9, 0))
    video.with_suffix(".txt").write_bytes("\ufeffOne.\r\n第二.\r\n".encode())
    (directory / f"._{video.name}").write_text("left by macOS")
    (directory / "game.json").write_text(json.dumps(GAME))
    in_shell = [path for path in directory.iterdir() if not path.name.startswith(".")]
    clips = build(
        {"directory": video_directory, "file": video, "glob": video_directory / "**" / "*.MP4", "shell": in_shell}[
            argument_kind
        ]
    )
    assert (clips[0]["source"], clips[0]["prompt"]) == (str(video), "One.\n第二.")
    assert clips.read_actions(0).tolist() == draw_random_buttons(9, 0).tolist()
    assert [record.has_actions for record in clips.records[1:]] == [False] * (argument_kind in ("directory", "shell"))


def test_names_are_printed_even_where_the_terminal_cannot_spell_them(build, video_directory, monkeypatch):
    write_numbered_video(video_directory / "x.mp4", 9)
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    build.with_name("对战")(video_directory)
    assert rb"\u5bf9\u6218 holds 1 clips" in terminal.buffer.getvalue()


def test_a_video_alone_in_its_directory_takes_actions_and_prompt(build, recordings):
    (recordings / "metadata.csv").unlink()
    (recordings / "recording-000.csv").rename(recordings / "actions.csv")
    (recordings / "prompt.txt").write_text("Mine.")
    assert not build(recordings).records[0].has_actions and "actions.csv matches no video" in build.output
    for other in recordings.glob("recording-00[12].*"):
        other.unlink()
    record = build(recordings, "--prune").records[0]
    assert record.has_actions and record.prompt == "Mine."


def test_ambiguous_sources_are_rejected(build, recordings):
    (recordings / "recording-000.txt").write_text("Another prompt.")
    assert "twice, with different" in build.expect_failure([recordings, recordings / "recording-000.mp4"])
    (recordings / "metadata_val.csv").touch()
    assert "metadata.csv and metadata_val.csv" in build.expect_failure(recordings)
    (recordings / "recording-001.parquet").touch()
    assert "could be its table" in build.expect_failure(recordings / "*.mp4")
    assert "matches no file" in build.expect_failure(recordings / "nothing-*.mp4")


def test_webdataset_shards_give_the_same_clips_as_their_files(build, recordings, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "shard-%03d.tar"), maxcount=2, verbose=0) as writer:
        for number, video in enumerate(sorted(recordings.glob("*.mp4"))):
            names = ("mp4", "csv") if number else ("video.mp4", "actions.csv")
            members = dict(zip(names, (video.read_bytes(), video.with_suffix(".csv").read_bytes()), strict=True))
            writer.write({"__key__": f"sample{number}", **members})
    clips = build(tmp_path / "shard-{000..001}.tar", "--game", recordings / "game.json")
    assert list_digests(clips) == list_digests(build.with_name("reference")(recordings))
    assert "shard-002.tar does not exist" in build.expect_failure(tmp_path / "shard-{000..002}.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_pairs_dotted_names_in_any_order(build, recordings, tmp_path, mode):
    (recordings / "prompt.txt").write_text(GAME["prompt"])
    files = {f"./day/match.v1.{n}.mp4": recordings / f"recording-00{n}.mp4" for n in (2, 0, 1)}
    files |= {f"./day/match.v1.{n}.csv": recordings / f"recording-00{n}.csv" for n in (0, 1, 2)}
    files["./day/match.v1.1.txt"] = recordings / "prompt.txt"
    (tmp_path / "game.json").write_text(json.dumps(GAME))
    clips = build(write_tar(tmp_path / ("x.tar" if mode == "w" else "x.tar.gz"), files, mode))
    assert list_digests(clips) == list_digests(build.with_name("reference")(recordings))
    assert Path(clips[0]["source"]).name == "match.v1.0.mp4"


def test_a_table_in_another_shard_than_its_video_is_an_error(build, recordings, tmp_path):
    videos = write_tar(tmp_path / "0.tar", {"a.mp4": recordings / "recording-000.mp4"})
    tables = write_tar(tmp_path / "1.tar", {"a.csv": recordings / "recording-000.csv"})
    assert "a.mp4 has no table" in build.expect_failure([videos, tables]) and "a.csv matches no video" in build.output


@pytest.mark.parametrize("corruption", ["in a member", "between members", "compressed", "checksum"])
def test_a_truncated_shard_is_listed_and_none_of_it_used(build, recordings, tmp_path, corruption):
    good = write_tar(tmp_path / "good.tar", {"a.mp4": recordings / "recording-000.mp4"})
    files = {"b.mp4": recordings / "recording-001.mp4", "b.csv": recordings / "recording-001.csv"}
    content = (path := write_tar(tmp_path / "cut.tar", files)).read_bytes()
    with tarfile.open(path) as archive:
        table = archive.getmember("b.csv")
    if corruption == "compressed":
        (path := tmp_path / "cut.tar.gz").write_bytes(gzip.compress(content)[:-60])
    elif corruption == "checksum":
        (path := tmp_path / "cut.tar.gz").write_bytes(gzip.compress(content, 0).replace(b"LEFT", b"LOFT"))
    else:
        path.write_bytes(content[: table.offset_data + 10 if corruption == "in a member" else table.offset])
    assert f"{path.name} is truncated" in build.expect_failure([good, path])
    assert len(open_cache(build.path)) == 2


def test_pruning_spares_the_clips_of_a_shard_that_cannot_be_read(build, recordings, tmp_path):
    shards = [write_tar(tmp_path / f"{n}.tar", {"a.mp4": recordings / f"recording-00{n}.mp4"}) for n in (0, 1)]
    build(shards)
    content = shards[1].read_bytes()
    shards[1].write_bytes(content[:700])
    assert len(build(shards, "--prune", "--skip_bad")) == 2
    shards[1].write_bytes(content)
    assert len(build(shards)) == 4 and build.encoded_count == 0


def test_a_parent_directory_is_that_of_a_links_target(build, tmp_path):
    expected = write_numbered_video(tmp_path / "data/videos/a.mp4", 9)
    write_numbered_video(tmp_path / "videos/a.mp4", 9, tag=1)
    (tmp_path / "data/lists").mkdir()
    write_rows(tmp_path / "data/lists/metadata.csv", ["video"], [["../videos/a.mp4"]])
    (tmp_path / "link").symlink_to(tmp_path / "data/lists")
    for argument in ("link/metadata.csv", "link/../videos", "link/../videos/*.mp4"):
        assert build(tmp_path / argument)[0]["source"] == str(expected)


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("target", ["unmounted", "recordings/day.2"])
def test_a_dangling_link_is_reported(build, video_directory, tmp_path, pattern, target):
    write_numbered_video(video_directory / "day.1/a.mp4", 9)
    (video_directory / "day.2").symlink_to(tmp_path / target)
    assert f"day.2: it is a link to {tmp_path / target}, which does not exist" in build.expect_failure(
        video_directory / pattern
    )
    assert len(build(video_directory / pattern, "--skip_bad")) == 1


def test_a_dangling_game_file_is_an_error(build, video_directory, tmp_path):
    write_numbered_video(video_directory / "a.mp4", 9)
    write_rows(video_directory / "metadata.csv", ["video"], [["a.mp4"]])
    (video_directory / "game.json").symlink_to(tmp_path / "missing.json")
    assert "game.json" in build.expect_failure(video_directory / "metadata.csv")


@pytest.mark.parametrize("has_metadata", [False, True])
def test_names_pair_in_either_unicode_normal_form(build, video_directory, has_metadata):
    decomposed, composed = (unicodedata.normalize(form, "Pokémon") for form in ("NFD", "NFC"))
    write_numbered_video(video_directory / decomposed / f"{decomposed}.mp4", 9)
    write_table(video_directory / decomposed / f"{composed}.csv", draw_random_buttons(9, 0))
    if has_metadata:
        row = [f"{composed}/{composed}.mp4", f"{composed}/{decomposed}.csv"]
        write_rows(video_directory / "metadata.csv", ["video", "action"], [row])
    assert (
        build(video_directory, "--buttons", "LEFT,RIGHT,JUMP").read_actions(0).tolist()
        == draw_random_buttons(9, 0).tolist()
    )
