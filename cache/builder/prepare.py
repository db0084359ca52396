"""The steps between planning and encoding: checking the weights and the disk, and listing the work."""

import shutil
from dataclasses import replace

import torch

from cache.builder.build_plan import BuildPlan
from cache.builder.cleanup import clear_staging, remove_temporary_files, remove_tokens
from cache.builder.inventory import FeatureRows
from cache.builder.resolve import validate_unchanged
from cache.builder.work import EncodeWork, group_rows_by_shard, list_missing_segments
from cache.builder.writer import create_groups, write_index
from cache.format import LATENTS, TOKENS, Index, Row, SplitRecord
from cache.io.input_file import InputFile
from cache.recordings.stat_cache import StatCache
from cache.report import format_bytes
from stateplay_models.backbones.base import CACHED_PARTS, Backbone, Part
from stateplay_models.devices import describe_device
from stateplay_models.errors import UserError

WEIGHTS_TOPIC = "weights"  # in the stat cache


def resolve_weights(plan: BuildPlan, device: torch.device) -> BuildPlan:
    """Return `plan` with the digests of the backbone's weights, which must equal those of the existing cache."""
    if not plan.previous:
        _describe_device(plan, device)  # raises for an unusable device, before the weights are downloaded
    digests = {part: _compute_weights_digest(plan.backbone, part, plan.stat_cache) for part in CACHED_PARTS}
    if plan.previous:
        for part, cached_digest in plan.previous.backbone.digests.items():
            setting_name = f"--backbone weights whose {part} has the digest"
            validate_unchanged(plan.settings.cache, setting_name, cached_digest, digests[part])
        token_width = plan.previous.backbone.token_width
    else:
        token_width = plan.backbone.load_patch_embedding().width
    backbone_entry = plan.empty_index.backbone._replace(digests=digests, token_width=token_width)
    return replace(plan, empty_index=replace(plan.empty_index, backbone=backbone_entry))


def remove_tokens_if_derived(plan: BuildPlan) -> BuildPlan:
    """Delete stored tokens before encoding, which may need their disk space. Return the plan for what remains."""
    if plan.empty_index.tokens_stored:
        return plan
    if plan.previous and plan.previous.tokens_stored:
        index = _strip_tokens(plan.previous)
        write_index(plan.root, index)  # first, so that readers who miss a chunk derive its tokens
        plan = replace(plan, previous=index)
    remove_tokens(plan.root)
    return plan


def prepare_directory(plan: BuildPlan, device: torch.device) -> EncodeWork:
    """Make the cache's directory ready for all ranks, and return what is left to encode."""
    work = _list_work(plan)
    if not work.is_empty:
        print(_describe_device(plan, device))
    clear_staging(plan.root)
    remove_temporary_files(plan.root)
    _validate_disk_space(work)
    create_groups(plan.root)
    plan.stat_cache.save()
    if not plan.previous or not plan.previous.is_complete:
        _write_incomplete_index(plan)
    print(f"To do:    {work.clip_count:,} clips and {len(work.prompts):,} prompts to encode", flush=True)
    return work


def _describe_device(plan: BuildPlan, device: torch.device) -> str:
    return describe_device(device, plan.settings.device, plan.backbone.name, plan.empty_index.backbone.token_width)


def _compute_weights_digest(backbone: Backbone, part: Part, stat_cache: StatCache) -> str:
    paths = backbone.find_files(part)
    if not paths:
        return backbone.compute_digest(part)
    signature = " ".join(f"{path}:{InputFile(str(path)).get_stat_signature()}" for path in paths)
    digest = stat_cache.get(WEIGHTS_TOPIC, part, signature)
    if not digest:
        digest = backbone.compute_digest(part)
        stat_cache.put(WEIGHTS_TOPIC, part, signature, digest)
    return digest


def _strip_tokens(index: Index) -> Index:
    recordings = []
    for recording in index.recordings:
        clips = []
        for clip in recording.clips:
            fields = {name: row for name, row in clip.fields.items() if name != TOKENS}
            clips.append(clip._replace(fields=fields))
        recordings.append(recording._replace(clips=clips))
    return replace(index, tokens_stored=False, recordings=recordings)


def _list_work(plan: BuildPlan) -> EncodeWork:
    index = plan.empty_index
    recordings = plan.clip_plan.recordings
    features = plan.inventory.find_features(index)
    prompts = {"", *(recording.prompt for recording in recordings)} if plan.backbone.has_text_encoder else set()
    return EncodeWork(
        plan.root,
        index,
        prompts=sorted(prompt for prompt in prompts if not plan.inventory.find_prompt(prompt, index)),
        segments=list_missing_segments(recordings, plan.scan.videos, index.spec, features),
        rows_without_tokens=group_rows_by_shard(_find_rows_without_tokens(plan, features)),
    )


def _find_rows_without_tokens(plan: BuildPlan, features: FeatureRows) -> set[Row]:
    """Return the stored latents that need tokens, including those of cached recordings that are now unreadable."""
    if not plan.empty_index.tokens_stored:
        return set()
    skipped_sources = {skipped.source for skipped in plan.skipped}
    kept_recordings = [recording for recording in plan.inventory.recordings if recording.source in skipped_sources]
    frames_ids = {
        clip.frames_id for recording in plan.clip_plan.recordings + kept_recordings for clip in recording.clips
    }
    return {rows[LATENTS] for frames_id, rows in features.items() if frames_id in frames_ids and TOKENS not in rows}


def _validate_disk_space(work: EncodeWork) -> None:
    clip_bytes = work.index.clip_bytes
    latent_bytes = work.clip_count * clip_bytes[LATENTS]
    token_bytes = 0
    if work.index.tokens_stored:
        token_bytes = (work.clip_count + work.token_row_count) * clip_bytes[TOKENS]
    free_bytes = shutil.disk_usage(work.root).free
    if latent_bytes + token_bytes <= free_bytes:
        return
    remedy = "Free some space"
    if token_bytes:
        remedy += f", or pass --visual_tokens derived, which needs {format_bytes(latent_bytes)}"
    raise UserError(
        f"The build needs {format_bytes(latent_bytes + token_bytes)}, and the disk of {work.root} has "
        f"{format_bytes(free_bytes)} free. {remedy}."
    )


def _write_incomplete_index(plan: BuildPlan) -> None:
    """Record the settings and the recordings, so that a killed build can be resumed without its flags."""
    recordings = [recording._replace(clips=[], inputs_fingerprint="") for recording in plan.clip_plan.recordings]
    split = SplitRecord(plan.val_fraction, {}, {})
    if plan.previous and not plan.settings.resplit:  # its clips were withdrawn, but models may have trained on them
        split = plan.previous.split._replace(fraction=plan.val_fraction)
    write_index(plan.root, replace(plan.empty_index, recordings=recordings, split=split))
