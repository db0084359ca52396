"""The transition tokenizer of Stage 1."""
