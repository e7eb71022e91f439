"""The run folder: manifest, assets, checkpoints, metrics and lock."""
