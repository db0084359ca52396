"""The modules of tools/benchmark.py: its inputs, our measurements, the DiffSynth reference and the report."""
