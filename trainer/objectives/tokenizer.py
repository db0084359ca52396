"""`stage1`: training the tokenizer alone, from cached tokens. It never imports DiffSynth or opens a backbone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from cache.spec import ClipSpec
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.tokenizer.folded import FoldedTokenizer, is_folding_faster
from stateplay_models.tokenizer.model import GameTransitionTokenizer, TokenizerOutput, compute_training_loss
from trainer.data.batches import TokenizerBatch
from trainer.objectives.base import LossTerm, Metrics, Objective

MIN_SHUFFLED_LOSS_RATIO = 1.05  # codes are informative if shuffling them raises the loss by at least this factor


class TokenizerObjective(Objective):
    loss_line_sizes = ("f", "tokens_per_frame")

    def __init__(
        self,
        tokenizer: GameTransitionTokenizer,
        patch_embedding: PatchEmbedding,
        spec: ClipSpec,
        derives_tokens: bool,
        dtype: torch.dtype,
        loss_form: str,
    ) -> None:
        """With `derives_tokens`, batches hold latents, which `patch_embedding` turns into tokens."""
        loss_term = LossTerm("tokenizer_loss", partial(compute_training_loss, form=loss_form))
        super().__init__(nn.ModuleDict({"transition_tokenizer": tokenizer}), [loss_term])
        self.tokenizer = tokenizer
        self.patch_embedding = patch_embedding
        self.derives_tokens = derives_tokens
        self.dtype = dtype
        self.frame_count = spec.latent_frames
        self.tokens_per_frame = spec.grid[0] * spec.grid[1]

        # On a GPU, the setup replaces this with its compiled form.
        self.training_pass: Callable[[Tensor], TokenizerOutput] = self._run_reference_pass
        if derives_tokens and is_folding_faster(patch_embedding):
            self.training_pass = FoldedTokenizer(tokenizer, patch_embedding)

    def compute_outputs(self, batch: TokenizerBatch) -> TokenizerOutput:
        with torch.autocast(batch.clips.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            output = self.training_pass(batch.clips)

        codes = output["z_indices"]
        clip_count, _, codes_per_step = codes.shape
        token_count = self.frame_count * self.tokens_per_frame
        self.sizes = {
            "f": self.frame_count,
            "tokens_per_frame": self.tokens_per_frame,
            "Lv": token_count,
            "M": codes_per_step,
        }
        # A folded pass never materializes the tokens.
        self.shapes["clean_visual_tokens"] = (clip_count, token_count, self.patch_embedding.width)
        self.record_shapes(z_indices=codes)
        return output

    def evaluate(self, batch: TokenizerBatch, other: TokenizerBatch) -> dict[str, Tensor]:
        tokens = self._get_tokens(batch.clips)
        other_tokens = self._get_tokens(other.clips)
        return score_tokenizer(self.tokenizer, tokens, other_tokens, self.frame_count)

    def summarize_scores(self, scores: dict[str, Tensor]) -> Metrics:
        return super().summarize_scores(scores) | compute_code_usage(scores["codes"])

    def list_warnings(self, metrics: Metrics, is_first_step: bool) -> list[str]:
        return [] if is_first_step else describe_uninformative_codes(metrics)

    def _run_reference_pass(self, clips: Tensor) -> TokenizerOutput:
        return self.tokenizer(self._get_tokens(clips), self.frame_count)

    def _get_tokens(self, clips: Tensor) -> Tensor:
        return self.patch_embedding(clips) if self.derives_tokens else clips


def score_tokenizer(
    tokenizer: GameTransitionTokenizer, tokens: Tensor, other_tokens: Tensor, frame_count: int
) -> dict[str, Tensor]:
    """Return each clip's codes, and its loss with them, with another clip's codes, and of predicting no change."""
    previous, change = tokenizer.extract_transitions(tokens, frame_count)
    output = tokenizer(tokens, frame_count)
    shuffled_embeddings = tokenizer.quantizer.embed_indices(tokenizer.encode(other_tokens, frame_count))
    shuffled_errors = tokenizer.compute_reconstruction_errors(previous, change, shuffled_embeddings)
    return {
        "tokenizer_loss": output["clip_losses"],
        "copy_loss": change.square().mean((1, 2, 3)),
        "shuffled_codes_loss": shuffled_errors.mean((1, 2)),
        "codes": output["z_indices"],
    }


def compute_code_usage(codes: Tensor) -> Metrics:
    """Return the entropy in nats and the perplexity of `codes` [N, f-1, M], averaged over the M tokens.

    The entropy is the transition loss of a predictor that knows only each code's frequency.
    """
    token_entropies = []
    for token_codes in codes.flatten(0, 1).T:
        frequencies = token_codes.bincount() / len(token_codes)
        token_entropies.append(torch.special.entr(frequencies).sum())
    entropy = torch.stack(token_entropies).mean()
    return {"code_entropy": entropy.item(), "code_perplexity": entropy.exp().item()}


def describe_uninformative_codes(metrics: Metrics) -> list[str]:
    """Return a warning if another clip's codes reconstruct a validation clip about as well as its own."""
    real_loss = metrics["val_tokenizer_loss"]
    shuffled_loss = metrics["val_shuffled_codes_loss"]
    if shuffled_loss >= real_loss * MIN_SHUFFLED_LOSS_RATIO:
        return []
    return [
        f"Shuffled codes do as well as the real ones ({shuffled_loss:.3f} against {real_loss:.3f}): "
        "this tokenizer's codes carry no information about the transitions. Train Stage 1 for longer."
    ]
