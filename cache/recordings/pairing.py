"""Pairing the videos of one directory with their action tables and prompts, by file name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from cache.io.input_file import InputFile, normalize_name

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".ts", ".mts", ".m2ts"),
    *(".mpg", ".mpeg", ".ogv", ".gif", ".3gp", ".mxf", ".nut", ".y4m", ".h264", ".h265", ".hevc"),
)
# In order of preference.
PRIMARY_TABLE_SUFFIXES = (".parquet", ".csv")
SECONDARY_TABLE_SUFFIXES = (".jsonl", ".tsv")
BINARY_TABLE_SUFFIXES = (".npy", ".mcap", ".bk2", ".pt", ".pkl")  # all but .npy are paired only to be rejected
EVENT_LOG_STEM = "inputs"  # OWL Control writes inputs.csv


class DirectoryListing:
    """The files of one directory, on disk or in a tar archive, by file name."""

    def __init__(self, files: Mapping[str, InputFile]) -> None:
        self.files = files
        self.video_names = [name for name in files if name.lower().endswith(VIDEO_SUFFIXES)]

        # Letter case is ignored, unless it is all that distinguishes two videos.
        is_case_sensitive = len({fold_name(name) for name in self.video_names}) < len(self.video_names)
        self._normalize = normalize_name if is_case_sensitive else fold_name
        self._file_by_normalized_name = {self._normalize(name): file for name, file in files.items()}

        self._non_videos_by_stem = defaultdict(list)
        for name in files.keys() - set(self.video_names):
            stems = {_get_stem(name), name.rsplit(".", 2)[0]}  # x.keys.npy has the stems x.keys and x
            for stem in stems:
                self._non_videos_by_stem[fold_name(stem)].append(files[name])

    def find_tables(self, video_name: str) -> list[InputFile]:
        """Return the most preferred candidates for the video's action table. More than one is ambiguous."""
        return (
            self.find_sidecars(video_name, "actions", PRIMARY_TABLE_SUFFIXES)
            or self.find_sidecars(video_name, "actions", SECONDARY_TABLE_SUFFIXES)
            or self.find_sidecars(video_name, EVENT_LOG_STEM, [".csv"])
            or self.find_sidecars(video_name, "actions", BINARY_TABLE_SUFFIXES)[:1]
        )

    def find_sidecars(self, video_name: str, role: str, suffixes: Sequence[str]) -> list[InputFile]:
        """Return the files with one of `suffixes` under the first stem that has any.

        For x.mp4 the stems are `x`, `x.mp4`, `x.ROLE`, and `ROLE` if it is the directory's only video.
        """
        video_stem = _get_stem(video_name)
        stems = [video_stem, video_name, f"{video_stem.removesuffix('.video')}.{role}"]
        if len(self.video_names) == 1:
            stems.append(role)
        for stem in stems:
            candidates = [self._find_file(stem + suffix) for suffix in suffixes]
            sidecars = [file for file in candidates if file]
            if sidecars:
                return sidecars
        return []

    def list_same_stem_files(self, video_name: str) -> list[InputFile]:
        """Return the files that share the video's stem and are not videos."""
        return sorted(self._non_videos_by_stem[fold_name(_get_stem(video_name))])

    def _find_file(self, name: str) -> InputFile | None:
        return self.files.get(name) or self._file_by_normalized_name.get(self._normalize(name))


def fold_name(name: str) -> str:
    """Return a file name in lower case and Unicode NFC, for comparison."""
    return normalize_name(name).lower()


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]
