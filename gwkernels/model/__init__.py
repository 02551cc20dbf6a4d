"""The transformer, its presets and its checkpoints."""
