"""Clip names of the form SOURCE@START_FRAME. Unlike a clip's index, its name is stable when a cache grows."""

import argparse
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import PurePath

from cache.io.input_file import InputFile
from stateplay_models.errors import UserError
lazy from cache.reader import ClipDataset, ClipRecord

_INDEX = r"[0-9]{1,18}"
_CLIP_REFERENCE = rf"{_INDEX}|.+?@{_INDEX}"
# A source may contain commas, so only a comma that follows a complete reference is a separator.
_LIST_ITEM = re.compile(rf"\s*({_CLIP_REFERENCE})\s*(?:,|\Z)", re.DOTALL)
_EXPECTED_SYNTAX = "a clip name, SOURCE@START_FRAME such as match.mp4@100, or an index of 0 or more"
_MAX_LISTED_SOURCES = 3


def format_clip_name(record: ClipRecord) -> str:
    return f"{record.source}@{record.start_frame}"


def parse_clip_reference(text: str) -> str:
    """Flag parser for one clip name or index."""
    if not re.fullmatch(_CLIP_REFERENCE, text, re.DOTALL):
        raise argparse.ArgumentTypeError(f"{text!r} is not {_EXPECTED_SYNTAX}")
    return text


def parse_clip_list(text: str) -> str:
    """Flag parser for comma-separated clip names or indices, which `resolve_clips` splits."""
    try:
        split_clip_list(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def split_clip_list(text: str) -> list[str]:
    references: list[str] = []
    position = 0
    while position < len(text) or not references:
        match = _LIST_ITEM.match(text, position)
        if match is None:
            raise UserError(f"{text[position:]!r} is not {_EXPECTED_SYNTAX}.")
        references.append(match[1])
        position = match.end()
    return references


def resolve_clip(clips: ClipDataset, reference: str | int) -> int:
    """Return the index in `clips` of one clip name or index."""
    indices = resolve_clips(clips, [reference])
    if len(indices) > 1:
        raise UserError(f"--clip {reference} names {len(indices)} clips. Give one.")
    return indices[0]


def resolve_clips(clips: ClipDataset, references: Iterable[str | int]) -> list[int]:
    """Return the indices in `clips` of clip names, indices or comma-separated lists of them, without duplicates.

    SOURCE is the video's absolute or relative path, or trailing path components that match exactly one recording.
    """
    indices_by_source: dict[str, dict[int, int]] = defaultdict(dict)
    for index, record in enumerate(clips.records):
        indices_by_source[record.source][record.start_frame] = index

    indices = []
    for reference in chain.from_iterable(split_clip_list(str(text)) for text in references):
        if "@" in reference:
            indices.append(_resolve_name(reference, indices_by_source, clips.location))
        else:
            clips.validate_index(int(reference))
            indices.append(int(reference))
    return list(dict.fromkeys(indices))


def _resolve_name(name: str, indices_by_source: dict[str, dict[int, int]], location: str) -> int:
    path, _, frame_text = name.rpartition("@")
    sources = _match_sources(path, indices_by_source)
    if not sources:
        message = f"--clip {name}: {location} has no clip of the recording {path}."
        same_name_sources = _match_sources(PurePath(path).name, indices_by_source)
        examples = (same_name_sources or list(indices_by_source))[:_MAX_LISTED_SOURCES]
        raise UserError(f"{message} Its recordings include {', '.join(examples)}.")
    if len(sources) > 1:
        examples = sources[:_MAX_LISTED_SOURCES]
        raise UserError(
            f"--clip {name} matches {len(sources):,} recordings, including {', '.join(examples)}. "
            "Give more of the path."
        )

    index_by_start_frame = indices_by_source[sources[0]]
    start_frame = int(frame_text)
    if start_frame not in index_by_start_frame:
        nearest = min(index_by_start_frame, key=lambda frame: abs(frame - start_frame))
        raise UserError(
            f"--clip {name}: no clip in {location} starts at frame {start_frame} of that recording. "
            f"The nearest is {path}@{nearest}."
        )
    return index_by_start_frame[start_frame]


def _match_sources(path: str, sources: Collection[str]) -> list[str]:
    """Return the source that equals `path` as an absolute path, or else all whose trailing components equal it."""
    absolute_path = InputFile.from_path(os.path.expanduser(path)).path  # noqa: PTH111
    for candidate in (path, absolute_path):
        if candidate in sources:
            return [candidate]
    suffix = _split_path(path)
    return [source for source in sources if _split_path(source)[-len(suffix) :] == suffix]


def _split_path(path: str) -> tuple[str, ...]:
    return PurePath(unicodedata.normalize("NFC", path)).parts
