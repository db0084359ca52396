"""The world models: Wan's DiT with a learned latent state, or with StatePlay's explicit state labels."""
