"""Turning the arguments of `--videos` into recordings: each video with its action table, prompt and group."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

lazy from webdataset.shardlists import expand_urls

from cache.format import BUILD_DIRECTORY, SkippedRecording
from cache.io.input_file import ARCHIVE_SUFFIXES, MAX_PROMPT_BYTES, MAX_TABLE_BYTES, InputFile, list_archive
from cache.recordings.lerobot import LeRobotIndex
from cache.recordings.metadata_files import Recording, normalize_text, read_metadata_file
from cache.recordings.pairing import EVENT_LOG_STEM, PRIMARY_TABLE_SUFFIXES, VIDEO_SUFFIXES, DirectoryListing, fold_name
from cache.recordings.stat_cache import StatCache
from cache.report import truncate_lines
from stateplay_models.errors import UserError

METADATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
SIDECAR_SUFFIXES = (".parquet", ".txt", ".npy")  # ignored as arguments, since a shell expands `directory/*` to them
EVENT_LOG_FILE = f"{EVENT_LOG_STEM}.csv"  # the metadata.json beside it lists no recordings
GAME_FILE = "game.json"
PAIRING_HINT = (
    "x.mp4 pairs with x.parquet, x.csv, x.jsonl, x.tsv or x.npy; a metadata file's `action` column pairs any names."
)

type PairingResults = dict[str, Recording | SkippedRecording]  # by the video's file name


class Sources:
    """The recordings that `--videos` names. An argument is a video, directory, glob, tar shard or metadata file.

    The results are `recordings`, `skipped` (unreadable sources), `game_files` and `notes`.
    """

    def __init__(self, arguments: Sequence[str], stat_cache: StatCache) -> None:
        self._stat_cache = stat_cache
        self._recording_by_source: dict[str, Recording] = {}
        self._visited_directories: set[Path] = set()
        self._game_directories: set[Path] = set()  # searched for a game.json
        self._pairings_by_directory: dict[Path, PairingResults] = {}
        self._metadata_files: set[InputFile] = set()
        self._metadata_sources: set[str] = set()  # the videos that a metadata file lists
        self._paired_tables: set[InputFile] = set()
        self._unpaired_tables: list[InputFile] = []
        self._same_stem_files: dict[str, list[InputFile]] = {}  # by video
        self._archive_members: list[InputFile] = []
        self._dangling_links: list[Path] = []
        self._notes: list[str] = []
        self.skipped: list[SkippedRecording] = []

        for argument in arguments:
            self._add_argument(argument)
        self._pair_lerobot_videos()
        self._group_views()
        self._report_dangling_links()

        self.recordings = sorted(self._recording_by_source.values(), key=_get_storage_position)
        self.skipped = list(dict.fromkeys(self.skipped))
        game_paths = [directory / GAME_FILE for directory in self._game_directories]
        self.game_files = sorted(path for path in game_paths if path.is_file() or path.is_symlink())
        if not self.recordings and not self.skipped:
            raise UserError(f"--videos {' '.join(arguments):.200} holds no video ({' '.join(VIDEO_SUFFIXES)}).")
        mismatch = self._describe_unpaired_files(in_archive=True)
        if mismatch:
            raise UserError(f"{mismatch} Give a sample's files one name, and pack them in one shard.")

    @property
    def notes(self) -> list[str]:
        """Messages for the user about files that look relevant but are not read."""
        used_files = self._list_used_files()
        unread_notes = []
        for recording in self.recordings:
            for file in self._same_stem_files.get(recording.source, ()):
                is_prompt = file.suffix == ".txt" and bool(recording.prompt)
                if file not in used_files and not is_prompt:
                    unread_notes.append(f"{file.name} is not read.")
        notes = [*self._notes, *truncate_lines(list(dict.fromkeys(unread_notes)))]
        mismatch = self._describe_unpaired_files(in_archive=False)
        if mismatch:
            notes.append(f"{mismatch} {PAIRING_HINT}")
        return notes

    def exclude_generated(self, sources: Collection[str]) -> set[str]:
        """Remove these generated videos, except those that a metadata file lists. Return the removed sources."""
        excluded = set(sources) - self._metadata_sources
        self.recordings = [recording for recording in self.recordings if recording.source not in excluded]
        if excluded:
            self._notes.append(
                f"{len(excluded):,} videos, such as {min(excluded)}, are generated previews or samples and are left "
                "out. To train on them, list them in a metadata file."
            )
        return excluded

    def _add_argument(self, argument: str) -> None:
        if "://" in argument or argument.startswith("pipe:"):
            raise UserError(f"--videos {argument}: recordings must be local files. Download or mount them first.")
        for pattern in _expand_shard_pattern(argument):
            if Path(pattern).exists():
                self._add_path(Path(InputFile.from_path(pattern).path), is_glob_match=False)
                continue
            matches = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))  # noqa: PTH111, PTH207
            if not matches:
                raise UserError(f"--videos {pattern} does not exist and matches no file.")
            for match in matches:
                self._add_path(Path(InputFile.from_path(match).path), is_glob_match=True)

    def _add_path(self, path: Path, is_glob_match: bool) -> None:
        name = fold_name(path.name)
        if _is_dangling_link(path):
            self._dangling_links.append(path)
        elif path.is_dir():
            self._add_directory(path)
        elif name.endswith(ARCHIVE_SUFFIXES):
            self._add_archive(path)
        elif name.endswith(VIDEO_SUFFIXES):
            self._add_video(path)
        elif name.endswith(METADATA_SUFFIXES):
            if self._is_metadata_file(path):
                self._add_metadata_file(path)
        elif not is_glob_match and not name.endswith(SIDECAR_SUFFIXES):
            raise UserError(f"--videos {path} is not a video, a directory, a tar shard or a CSV or JSON metadata file.")

    def _add_video(self, path: Path) -> None:
        self._game_directories.add(path.parent)
        pairings = self._pair_directory(path.parent)
        result = pairings.get(path.name)
        if result is None:  # on Windows and macOS, the name may have been typed in another letter case
            matches = (pairings[name] for name in pairings if fold_name(name) == fold_name(path.name))
            result = next(matches, Recording(InputFile(str(path))))
        self._add_result(result)

    def _is_metadata_file(self, path: Path) -> bool:
        """Tell a metadata file from the tables and game.json, which a shell also passes for `directory/*`."""
        name = fold_name(path.name)
        if name == GAME_FILE or (name == "metadata.json" and path.with_name(EVENT_LOG_FILE).exists()):
            return False
        if name.startswith("metadata"):
            return True
        self._pair_directory(path.parent)
        return InputFile(str(path)) not in self._paired_tables

    def _add_directory(self, directory: Path) -> None:
        """Add the recordings of the directory's metadata file, or else its videos, shards and subdirectories."""
        real_path = directory.resolve()
        is_cache = (directory / BUILD_DIRECTORY).exists()
        if real_path in self._visited_directories or is_cache or _is_run_directory(directory):
            return
        self._visited_directories.add(real_path)
        self._game_directories.add(directory)

        entries = _scan_directory(directory)
        metadata_names = [name for name in entries if _is_metadata_csv(name)]
        if len(metadata_names) > 1:
            raise UserError(f"{directory} holds {' and '.join(metadata_names)}. Name the ones to use in --videos.")
        if metadata_names:
            self._add_metadata_file(directory / metadata_names[0])
            return

        for name, entry in entries.items():
            if entry.is_symlink() and _is_dangling_link(directory / name):
                self._dangling_links.append(directory / name)
            elif entry.is_dir():
                self._add_directory(directory / name)
            elif name.lower().endswith(ARCHIVE_SUFFIXES):
                self._add_archive(directory / name)
            elif name.lower() in ("metadata.json", "metadata.jsonl") and EVENT_LOG_FILE not in entries:
                self._notes.append(f"{directory / name} is not read unless --videos names it.")
        for result in self._pair_directory(directory).values():
            self._add_result(result)

    def _add_archive(self, path: Path) -> None:
        archive = InputFile(str(path))
        self._game_directories.add(path.parent)

        def list_members() -> list[tuple[str, int, int]]:
            return [(file.member, file.offset, file.size) for file in list_archive(archive.path)]

        try:
            members = self._stat_cache.get_or_compute("members", archive, list_members)
        except (UserError, OSError) as error:
            self.skipped.append(SkippedRecording(archive.name, str(error)))
            return
        files_by_directory: dict[PurePosixPath, dict[str, InputFile]] = defaultdict(dict)
        for member, offset, size in members:
            member_path = PurePosixPath(member)
            if not member_path.name.startswith("."):
                files_by_directory[member_path.parent][member_path.name] = InputFile(archive.path, member, offset, size)
        for files in files_by_directory.values():
            self._archive_members += files.values()
            for result in self._pair_files(files).values():
                self._add_result(result)

    def _add_metadata_file(self, path: Path) -> None:
        self._game_directories.add(path.parent)
        self._metadata_files.add(InputFile(str(path)))
        recordings, notes = read_metadata_file(path)
        self._notes += notes
        for recording in recordings:
            self._add_result(recording)
            self._metadata_sources.add(recording.source)
            video_directory = Path(recording.video.path).parent
            if not recording.table and video_directory.is_dir():
                self._pair_directory(video_directory)  # so that `notes` names a table that the file does not list

    def _add_result(self, result: Recording | SkippedRecording) -> None:
        if isinstance(result, SkippedRecording):
            self.skipped.append(result)
            return
        first_recording = self._recording_by_source.setdefault(result.source, result)
        if first_recording != result:
            raise UserError(f"--videos gives {result.source} twice, with different tables, prompts or other columns.")

    def _pair_directory(self, directory: Path) -> PairingResults:
        if directory not in self._pairings_by_directory:
            entries = _scan_directory(directory)
            files = {name: InputFile(entry.path) for name, entry in entries.items() if not _is_directory(entry)}
            self._pairings_by_directory[directory] = self._pair_files(files)
        return self._pairings_by_directory[directory]

    def _pair_files(self, files: dict[str, InputFile]) -> PairingResults:
        """Pair the files of one directory, and remember those that remain unpaired."""
        listing = DirectoryListing({name: file for name, file in files.items() if name != GAME_FILE})
        results: PairingResults = {}
        for video_name in listing.video_names:
            source = files[video_name].name
            self._same_stem_files[source] = listing.list_same_stem_files(video_name)
            try:
                results[video_name] = self._pair_video(listing, video_name)
            except (UserError, OSError) as error:
                results[video_name] = SkippedRecording(source, str(error))
        for name, file in files.items():
            if name.lower().endswith(PRIMARY_TABLE_SUFFIXES) and file not in self._paired_tables:
                self._unpaired_tables.append(file)
        return results

    def _pair_video(self, listing: DirectoryListing, video_name: str) -> Recording:
        tables = listing.find_tables(video_name)
        if not tables:
            json_files = listing.find_sidecars(video_name, "actions", [".json"])
            tables = [file for file in json_files if self._is_gamefactory_table(file)]
        self._paired_tables.update(tables)
        if len(tables) > 1:
            raise UserError(f"both {tables[0].name} and {tables[1].name} could be its table. Remove one.")
        prompt_files = listing.find_sidecars(video_name, "prompt", [".txt"])
        prompt = self._read_prompt(prompt_files[0]) if prompt_files else ""
        return Recording(listing.files[video_name], tables[0] if tables else None, prompt)

    def _read_prompt(self, file: InputFile) -> str:
        return self._stat_cache.get_or_compute("prompt", file, lambda: normalize_text(file.read_text(MAX_PROMPT_BYTES)))

    def _is_gamefactory_table(self, file: InputFile) -> bool:
        """GameFactory's x.json is paired, so that it is rejected. Any other x.json only describes its video."""

        def has_actions() -> bool:
            try:
                value = file.parse_json(file.read_text(MAX_TABLE_BYTES))
            except UserError, OSError:
                return False
            return isinstance(value, dict) and isinstance(value.get("actions"), dict)

        return self._stat_cache.get_or_compute("gamefactory", file, has_actions)

    def _pair_lerobot_videos(self) -> None:
        """Find the tables of the videos in LeRobot data sets, which are stored in another directory."""
        index = LeRobotIndex(self._archive_members)
        for source, recording in list(self._recording_by_source.items()):
            if recording.table or source in self._metadata_sources:
                continue
            try:
                video = index.find_video(source)
            except (UserError, OSError) as error:
                del self._recording_by_source[source]
                self.skipped.append(SkippedRecording(source, str(error)))
                continue
            if video:
                first_table = video.episodes[0].table
                self._recording_by_source[source] = replace(recording, table=first_table, lerobot_video=video)

    def _group_views(self) -> None:
        """Group the LeRobot videos by their first episode, if several cameras show any of their episodes."""
        episodes_by_source = {
            source: recording.lerobot_video.episodes
            for source, recording in self._recording_by_source.items()
            if recording.lerobot_video
        }
        view_counts = Counter(episode.name for episodes in episodes_by_source.values() for episode in episodes)
        for source, episodes in episodes_by_source.items():
            if any(view_counts[episode.name] > 1 for episode in episodes):
                self._recording_by_source[source] = replace(self._recording_by_source[source], group=episodes[0].name)

    def _report_dangling_links(self) -> None:
        """Report the symlinks that may stand for recordings. A recording's own video and table are reported with it."""
        reported_names = {*self._recording_by_source, *(file.name for file in self._paired_tables)}
        for path in self._dangling_links:
            if str(path) not in reported_names:
                cause = f"it is a link to {path.readlink()}, which does not exist. Restore that, or delete the link."
                self.skipped.append(SkippedRecording(str(path), cause))

    def _list_used_files(self) -> set[InputFile]:
        tables = {table for recording in self.recordings for table in recording.tables}
        return tables | self._metadata_files

    def _describe_unpaired_files(self, in_archive: bool) -> str | None:
        """Name a video without a table and a table without a video, if both exist: in archives, or else on disk."""
        used_files = self._list_used_files()
        tables = [file for file in self._unpaired_tables if file not in used_files and bool(file.member) == in_archive]
        videos = [recording.video for recording in self.recordings if not recording.table]
        videos = [file for file in videos if bool(file.member) == in_archive]
        if tables and videos:
            return f"{videos[0].name} has no table, and {tables[0].name} matches no video."
        return None


def is_run_preview(source: str) -> bool:
    """Return whether a video is a training run's preview. Those of release 0.1 have no metadata tag that says so."""
    directory = Path(source).parent
    return directory.name == "previews" and _is_run_directory(directory.parent)


def _is_run_directory(directory: Path) -> bool:
    config_path = directory / "config.json"
    has_run_files = (directory / "metrics.jsonl").is_file() and config_path.is_file()
    return has_run_files and b'"train_mode"' in config_path.read_bytes()


def _get_storage_position(recording: Recording) -> tuple[str, int, str]:
    """Return the sort key under which a compressed tar is read sequentially."""
    return recording.video.path, recording.video.offset, recording.source


def _expand_shard_pattern(argument: str) -> list[str]:
    """Expand a WebDataset pattern: braces, `::` between lists, and ${NAME} for the environment variable WDS_NAME."""
    is_pattern = "{" in argument or "::" in argument
    if Path(argument).exists() or not is_pattern:
        return [argument]
    try:
        return expand_urls(argument.replace(os.sep, "/"))  # a backslash would escape a brace
    except (ValueError, AssertionError) as error:
        raise UserError(f"--videos {argument} does not exist, and is not a valid pattern ({error}).") from error


def _is_metadata_csv(name: str) -> bool:
    return name.lower().startswith("metadata") and name.lower().endswith(".csv")


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir needs no system call, but raises for a symlink loop.
    return Path(entry.path).is_dir() if entry.is_symlink() else entry.is_dir()


def _is_dangling_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _scan_directory(directory: Path) -> dict[str, os.DirEntry[str]]:
    """Return the entries by name, in sorted order, without hidden ones such as the `._x.mp4` that macOS creates."""
    with os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(".")]
    return {entry.name: entry for entry in sorted(visible_entries, key=lambda entry: entry.name)}
