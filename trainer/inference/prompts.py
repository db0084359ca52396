"""Embedding the prompts of a rollout, and deciding which of them get text guidance."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from stateplay_models.dit.text import pad_context
from trainer.weights.metadata import CheckpointMetadata


class PromptEmbeddings(NamedTuple):
    prompt: Tensor | None = None  # [L, D]; None without a text encoder
    negative_prompt: Tensor | None = None  # [L, D]; None if text guidance is off


def embed_prompts(
    metadata: CheckpointMetadata,
    prompts: Collection[str],
    encode: Callable[[str], Tensor | None],
    negative_prompt: str = "",
    force_guidance: bool = False,
    min_length: int = 0,
) -> dict[str, PromptEmbeddings]:
    """Return the embeddings of each prompt. All are padded to one length, so that the blocks compile only once."""
    guided_prompts = set(prompts)
    if not force_guidance and not negative_prompt:
        guided_prompts = {prompt for prompt in prompts if metadata.is_guidance_effective(prompt)}
    texts = set(prompts)
    if guided_prompts:
        texts.add(negative_prompt)

    embeddings = {}
    for text in texts:
        embedding = encode(text)
        if embedding is not None:
            embeddings[text] = embedding
    length = max([min_length, *map(len, embeddings.values())])
    padded = {text: pad_context(embedding, length) for text, embedding in embeddings.items()}
    return {
        prompt: PromptEmbeddings(padded.get(prompt), padded.get(negative_prompt) if prompt in guided_prompts else None)
        for prompt in prompts
    }
