"""Sources and splits, sampling, augmentation and the loaders."""
