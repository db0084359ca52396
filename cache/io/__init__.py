"""Files, locks and progress: what every other part reads and writes with."""
