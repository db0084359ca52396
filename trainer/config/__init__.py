"""The training modes, and how flags, presets and earlier runs are resolved into the settings of a run."""
