"""The comparison of the checkpoints, as a printed table, report.json and clips.csv."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cache.clip_names import format_clip_name
from cache.io.atomic import write_text
from cache.recordings.tabular import write_csv
from trainer.evaluation.clips import EvaluationClips
from trainer.evaluation.intervals import MIN_CLUSTERS, compute_paired_interval
from trainer.evaluation.report_directory import CLIP_SCORES, REPORT
from trainer.evaluation.scoring import Scores
from trainer.inference.settings import SamplerSettings

Report = dict[str, Any]  # the content of report.json


def build_report(
    clips: EvaluationClips, checkpoints: list[Scores], sampler: SamplerSettings | None, seed: int
) -> Report:
    """Compare the checkpoints. `sampler` is None if none of them generates video."""
    entries = []
    metrics_without_interval: set[str] = set()
    for scores in checkpoints:
        values = {name: statistic.value for name, statistic in scores.metrics.items()} | scores.references
        finite_values = {name: value for name, value in sorted(values.items()) if math.isfinite(value)}
        differences = _compute_differences(clips, scores, checkpoints, seed)
        metrics_without_interval |= {name for name in differences if differences[name]["interval"] is None}
        entries.append(
            {"path": str(scores.path), **finite_values, "by_horizon": scores.curves, "differences": differences}
        )
    cluster_count = len(set(clips.clusters))
    if metrics_without_interval:
        clips.add_note(_explain_missing_intervals(metrics_without_interval, cluster_count))
    return {
        "cache": clips.dataset.location,
        "clips": len(clips.scored),
        "recordings": cluster_count,
        "sampler": asdict(sampler) if sampler else None,
        "checkpoints": entries,
        "notes": list(clips.notes),
    }


def _compute_differences(
    clips: EvaluationClips, scores: Scores, checkpoints: list[Scores], seed: int
) -> dict[str, Any]:
    """Return each metric's difference from the first checkpoint that has the metric, with its interval."""
    differences = {}
    for name, statistic in scores.metrics.items():
        reference = next(other for other in checkpoints if name in other.metrics)
        difference = statistic.value - reference.metrics[name].value
        if reference is scores or not math.isfinite(difference):
            continue
        cause = _explain_incomparability(name, reference, scores)
        if cause:
            clips.add_note(f"{name} cannot be compared between {reference.path} and {scores.path}: {cause}.")
            continue
        interval = compute_paired_interval(reference.metrics[name], statistic, clips.clusters, seed)
        differences[name] = {"difference": difference, "interval": interval}
    return differences


def _explain_missing_intervals(metric_names: set[str], cluster_count: int) -> str:
    if cluster_count < MIN_CLUSTERS:
        problem = f"The differences have no interval, because the clips are from only {cluster_count}"
    else:
        names = ", ".join(sorted(metric_names))
        problem = f"The differences in {names} have no interval, because too few have steps that count for them"
    return (
        f"A 95% interval needs at least {MIN_CLUSTERS} recordings, or groups if the cache has them. {problem}. "
        "Add held-out recordings to the cache, or raise --max_clips if it limits them."
    )


def _explain_incomparability(metric: str, reference: Scores, candidate: Scores) -> str | None:
    """Return why `metric` has a different meaning for the two checkpoints, or None if it can be compared."""
    if metric == "video_loss":
        reference_chunk = reference.metadata.chunk_frames
        candidate_chunk = candidate.metadata.chunk_frames
        if reference_chunk != candidate_chunk:
            return f"they have --chunk_frames {reference_chunk} and {candidate_chunk}, and so different noise levels"
        if reference.metadata.is_baseline != candidate.metadata.is_baseline:
            return "a baseline's loss sees the noised state labels of the frames that it predicts"
    if metric == "tokenizer_loss" and reference.change_scale != candidate.change_scale:
        return "each is divided by a scale from its own training clips"
    if metric == "action_loss" and reference.metadata.head != candidate.metadata.head:
        return "a diffusion head sees the noised actions, and a regression head does not"
    return None


def format_table(report: Report) -> str:
    entries = report["checkpoints"]
    metric_names = sorted({name for entry in entries for name, value in entry.items() if isinstance(value, float)})
    header = ["", *(f"[{number}]" for number in range(1, len(entries) + 1))]
    rows = [header] + [[name, *(_format_cell(entry, name) for entry in entries)] for name in metric_names]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    lines = [f"{report['clips']:,} clips of {report['recordings']:,} recordings, which none of these trained on:"]
    lines += [f"[{number}] {entry['path']}" for number, entry in enumerate(entries, 1)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    if report["sampler"]:
        lines.append("Sampled with " + " ".join(f"--{name} {value}" for name, value in report["sampler"].items()))
    if any(difference["interval"] for entry in entries for difference in entry["differences"].values()):
        lines.append("In brackets: the 95% interval of the difference from the first value in the row.")
    lines += [f"Note: {note}" for note in report["notes"]]
    return "\n".join(lines)


def _format_cell(entry: dict[str, Any], name: str) -> str:
    if name not in entry:
        return "-"
    interval = entry["differences"].get(name, {}).get("interval")
    if interval is None:
        return f"{entry[name]:.4g}"
    low, high = interval
    return f"{entry[name]:.4g} [{low:+.2g}, {high:+.2g}]"


def write_report(directory: Path, report: Report, clips: EvaluationClips, checkpoints: list[Scores]) -> None:
    write_text(directory / REPORT, json.dumps(report, indent=2) + "\n")
    _write_clip_scores(directory / CLIP_SCORES, clips, checkpoints)


def _write_clip_scores(path: Path, clips: EvaluationClips, checkpoints: list[Scores]) -> None:
    """Write a row for each checkpoint and clip. A metric that a row lacks is left empty."""
    clip_values = [_collect_clip_values(scores) for scores in checkpoints]
    metric_names = sorted({name for values_by_name in clip_values for name in values_by_name})
    rows = []
    for scores, values_by_name in zip(checkpoints, clip_values, strict=True):
        for index, clip in enumerate(clips.scored):
            record = clips.dataset.records[clip]
            values = [values_by_name[name][index] if name in values_by_name else math.nan for name in metric_names]
            cells = [value if math.isfinite(value) else "" for value in values]
            rows.append([str(scores.path), format_clip_name(record), record.source, record.start_frame, *cells])
    write_csv(path, ["checkpoint", "clip", "source", "start_frame", *metric_names], rows)


def _collect_clip_values(scores: Scores) -> dict[str, list[float]]:
    values_by_name = {name: statistic.clip_values for name, statistic in scores.metrics.items()}
    return {name: values.tolist() for name, values in values_by_name.items() if values is not None}
