"""The `evaluate` command, from its flags to its report. Only one model is in memory at a time."""

import atexit
import gc
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch

from cache.io.output_files import create_staging_directory
from cache.runtime.ranks import Ranks
from stateplay_models.devices import describe_device
from stateplay_models.errors import UserError
from trainer.evaluation import figures, report_directory
from trainer.evaluation.clips import EvaluationClips, choose_clips
from trainer.evaluation.latent_state_metrics import score_latent_state, score_policy
from trainer.evaluation.report import build_report, format_table, write_report
from trainer.evaluation.scoring import Scorer, Scores
from trainer.evaluation.settings import EvaluateSettings
from trainer.evaluation.tokenizer_metrics import score_tokenizer
from trainer.evaluation.video_metrics import score_world_model
from trainer.inference.settings import DEFAULT_CFG_SCALE, GenerationSettings, SamplerSettings
from trainer.inference.world_model import WorldModel, require_null_action
from trainer.weights.metadata import require_metadata


@torch.no_grad()
def evaluate(settings: EvaluateSettings) -> None:
    torch.set_flush_denormal(True)
    output_directory = Path(settings.output)
    report_directory.validate_report_directory(output_directory)
    checkpoints = [Scores(path, require_metadata(path)) for path in map(Path, settings.checkpoint)]
    world_models = [scores for scores in checkpoints if scores.is_world_model]
    clips = choose_clips(settings, [(scores.path, scores.metadata) for scores in checkpoints])
    for scores in world_models:
        require_null_action(settings, scores.metadata, scores.path)

    ranks = Ranks(settings.device)
    dataset = clips.dataset
    ranks.print_main(describe_device(ranks.device, settings.device, dataset.backbone_name, dataset.token_width))
    scorer = Scorer(clips, ranks, settings.seed)
    if scorer.labels and any(scores.metadata.head is None for scores in checkpoints):
        ranks.print_main(f"Fitting the inverse model to {len(clips.probe_training):,} training clips.")
        scorer.fit_inverse_model()
    if ranks.is_main:
        _score_small_models(scorer, checkpoints)

    control_strips = None
    sampler = _resolve_sampler(settings, clips, world_models)
    for scores in world_models:
        generation_settings = GenerationSettings(
            checkpoint=str(scores.path), backbone=settings.backbone, device=settings.device, **asdict(sampler)
        )
        world = WorldModel(generation_settings, dataset, clips.prompts)
        score_world_model(scorer, scores, world, settings.windows)
        if ranks.is_main and control_strips is None:
            control_strips = figures.generate_control_strips(clips, world, settings.seed)
        del world
        gc.collect()

    if ranks.is_main:
        report = build_report(clips, checkpoints, sampler if world_models else None, settings.seed)
        print(format_table(report), flush=True)
        with create_staging_directory(output_directory) as staging_directory:
            write_report(staging_directory, report, clips, checkpoints)
            _write_figures(staging_directory, scorer, checkpoints, control_strips, settings.backbone)
            report_directory.publish_report(staging_directory, output_directory)
        print(f"Wrote {output_directory}")
    ranks.barrier()
    atexit.register(ranks.close)  # registered last, because closing could hang after an error


def _score_small_models(scorer: Scorer, checkpoints: list[Scores]) -> None:
    """Compute the metrics that need no DiT: those of policies, tokenizers and latent states."""
    world_model_paths = [scores.path for scores in checkpoints if scores.is_world_model]
    for scores in checkpoints:
        if scores.metadata.head:
            score_policy(scorer, scores, world_model_paths)
        elif scores.metadata.tokenizer:
            score_tokenizer(scorer, scores)
        if scores.metadata.latent_state and scores.path.suffix == ".safetensors":
            score_latent_state(scorer, scores)


def _resolve_sampler(settings: EvaluateSettings, clips: EvaluationClips, world_models: list[Scores]) -> SamplerSettings:
    """Return the sampler for all checkpoints, with no value left to a checkpoint's own default."""
    sampler = SamplerSettings(**{field.name: getattr(settings, field.name) for field in fields(SamplerSettings)})
    cfg_scale = _choose_cfg_scale(clips, world_models) if sampler.cfg_scale is None else sampler.cfg_scale
    return replace(sampler, num_inference_steps=sampler.step_count, cfg_scale=cfg_scale)


def _choose_cfg_scale(clips: EvaluationClips, world_models: list[Scores]) -> float:
    """Return the default text guidance if it has an effect on every checkpoint, or else 1."""
    prompts = [prompt for prompt in clips.prompts if prompt and clips.dataset.has_prompt(prompt)]
    if not prompts:
        return 1.0
    for scores in world_models:
        if not all(scores.metadata.is_guidance_effective(prompt) for prompt in prompts):
            clips.add_note(
                f"Text guidance is off for all checkpoints, because all training clips of {scores.path} had one "
                "prompt. --cfg_scale turns it on for all."
            )
            return 1.0
    return DEFAULT_CFG_SCALE


def _write_figures(
    directory: Path,
    scorer: Scorer,
    checkpoints: list[Scores],
    control_strips: figures.Strips | None,
    backbone: str | None,
) -> None:
    clips = scorer.clips
    figures.draw_metrics(directory / report_directory.METRICS_FIGURE, checkpoints, clips.dataset.spec.fps)
    if control_strips:
        figures.draw_strips(directory / report_directory.CONTROLS_FIGURE, control_strips)
        figures.write_side_by_side(directory / report_directory.ROLLOUTS_VIDEO, clips, checkpoints)
    tokenizer_scores = next((scores for scores in checkpoints if scores.codes is not None), None)
    if tokenizer_scores is None:
        return
    try:
        decoder = tokenizer_scores.metadata.open_backbone(backbone).load_decoder(scorer.ranks.device)
        figures.draw_codes(directory / report_directory.CODES_FIGURE, clips, tokenizer_scores, decoder)
    except UserError as error:  # a tokenizer's metrics need no backbone
        print(f"{report_directory.CODES_FIGURE} needs the VAE, and is left out. {error}")
