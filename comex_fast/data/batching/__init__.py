"""From rows to the encoder's input: sampling, crops, the loaders and the colour stage."""
