"""The files of `evaluate --output`, which replace an earlier report's and no others."""

import json
from pathlib import Path

from cache.io.output_files import Manifest, require_replaceable
from stateplay_models.errors import UserError
from trainer.inference.sample_files import is_generated_video

REPORT = "report.json"
CLIP_SCORES = "clips.csv"
METRICS_FIGURE = "report.png"
CONTROLS_FIGURE = "controls.png"
CODES_FIGURE = "codes.png"
ROLLOUTS_VIDEO = "rollouts.mp4"
FILE_NAMES = (REPORT, CLIP_SCORES, METRICS_FIGURE, CONTROLS_FIGURE, CODES_FIGURE, ROLLOUTS_VIDEO)

_REPORT_KEYS = {"cache", "clips", "recordings", "checkpoints", "notes"}
_METRIC_BY_OPTIONAL_FILE = {CONTROLS_FIGURE: "psnr", ROLLOUTS_VIDEO: "psnr", CODES_FIGURE: "tokenizer_loss"}
_CLIP_SCORES_HEADER = b"checkpoint,clip,source,start_frame"
_HEADER_BYTES = 256


def validate_report_directory(output_directory: Path) -> None:
    """Raise UserError if a report would overwrite or delete a file that is not part of an earlier report."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"--output {output_directory} is a file. Give a directory.")
    manifest = Manifest.locate(output_directory / REPORT)
    is_generated = manifest.contains if manifest.path.exists() else _matches_report
    for name in FILE_NAMES:
        require_replaceable(output_directory / name, is_generated)


def publish_report(staging_directory: Path, output_directory: Path) -> None:
    """Move the report in `staging_directory` to `output_directory`, and delete the rest of an earlier one."""
    validate_report_directory(output_directory)
    staged_files = [staging_directory / name for name in FILE_NAMES if (staging_directory / name).exists()]
    replaced_files = [output_directory / name for name in FILE_NAMES]
    Manifest.locate(output_directory / REPORT).publish(staged_files, replaced_files)


def _matches_report(path: Path) -> bool:
    """Recognize a file by its format and by the report.json beside it. Release 0.2 wrote no manifest."""
    metric_names = _read_metric_names(path.with_name(REPORT))
    if not metric_names:
        return False
    if path.name in _METRIC_BY_OPTIONAL_FILE and _METRIC_BY_OPTIONAL_FILE[path.name] not in metric_names:
        return False
    if path.name == REPORT:
        return True
    if path.name == ROLLOUTS_VIDEO:
        return is_generated_video(path)
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return header.startswith(_CLIP_SCORES_HEADER) if path.name == CLIP_SCORES else b"Matplotlib" in header


def _read_metric_names(path: Path) -> set[str]:
    """Return the keys of a report's checkpoint entries, or an empty set if `path` is not a report."""
    try:
        report = json.loads(path.read_bytes())
        if not report.keys() >= _REPORT_KEYS:
            return set()
        return {name for entry in report["checkpoints"] for name in entry}
    except OSError, ValueError, TypeError, AttributeError:
        return set()
