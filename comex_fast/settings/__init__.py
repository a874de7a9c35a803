"""The settings: their groups, bounds, presets and recipes. Nothing here loads torch."""
