"""From a file to its pixels, for one picture or for a batch."""
