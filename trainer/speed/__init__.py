"""torch.compile, CUDA graphs and float8. Each is verified at run time before it is used."""
