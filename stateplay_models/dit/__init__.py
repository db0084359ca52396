"""Wan's diffusion transformer (DiT): a forward pass of our own over DiffSynth's modules and weights."""
