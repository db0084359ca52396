"""The metrics of a tokenizer: its loss, and how well the actions can be predicted from its codes."""

from collections.abc import Iterator
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from stateplay_models.tokenizer.loading import load_tokenizer
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from trainer.evaluation import probes
from trainer.evaluation.scoring import SMALL_MODEL_BATCH_SIZE, Scorer, Scores
from trainer.evaluation.statistics import compute_mean


def score_tokenizer(scorer: Scorer, scores: Scores) -> None:
    clips = scorer.clips
    latent_frames = clips.dataset.spec.latent_frames
    tokenizer = load_tokenizer(scores.path).to(scorer.ranks.device)
    outputs = [tokenizer(tokens, latent_frames) for tokens in _read_token_batches(scorer, clips.scored)]
    codes = torch.cat([output["z_indices"] for output in outputs])
    losses = torch.cat([output["clip_losses"] for output in outputs])
    scores.codes = codes.cpu()
    scores.change_scale = tokenizer.change_scale.item()
    scores.metrics["tokenizer_loss"] = compute_mean(losses.cpu().numpy())
    labels = scorer.labels
    if labels is None:
        return

    training_tokens = _read_token_batches(scorer, clips.probe_training)
    training_codes = torch.cat([tokenizer.encode(tokens, latent_frames) for tokens in training_tokens])
    training_digits = _convert_to_digits(tokenizer, training_codes)
    build_probe = partial(probes.build_code_probe, training_digits.shape[2], labels.output_count)
    probe = scorer.fit_probe(build_probe, training_digits)

    actions = scorer.read_actions(clips.scored)
    from_codes = probes.run_probe(probe, _convert_to_digits(tokenizer, codes))
    scores.metrics |= labels.score_outputs(from_codes, actions, "code_accuracy", "code_axis_r2")
    from_latents = scorer.predict_actions(scorer.read_latents(clips.scored))
    ceilings = labels.score_outputs(from_latents, actions, "code_accuracy_ceiling", "code_axis_r2_ceiling")
    scores.references |= {name: statistic.value for name, statistic in ceilings.items()}
    chance_accuracy = labels.compute_chance_accuracy(actions)
    if chance_accuracy is not None:
        scores.references["code_accuracy_chance"] = chance_accuracy


def _read_token_batches(scorer: Scorer, indices: list[int]) -> Iterator[Tensor]:
    """Yield the clips' clean visual tokens, [B, f*P, C]."""
    device = scorer.ranks.device
    patch_embedding = scorer.clips.dataset.load_patch_embedding().to(device)
    for batch in batched(indices, SMALL_MODEL_BATCH_SIZE, strict=False):
        yield patch_embedding(scorer.read_latents(batch).to(device))


def _convert_to_digits(tokenizer: GameTransitionTokenizer, codes: Tensor) -> Tensor:
    """Convert `codes` [clips, n, M] to their FSQ digits, scaled to [-1, 1], [clips, n, M * digits]."""
    quantizer = tokenizer.quantizer
    return (quantizer.get_digits(codes) / (quantizer.levels - 1) * 2 - 1).flatten(2).cpu()
