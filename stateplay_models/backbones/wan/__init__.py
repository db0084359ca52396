"""Wan2.2-TI2V-5B: its files, and loaders for its VAE, T5 and DiT."""
