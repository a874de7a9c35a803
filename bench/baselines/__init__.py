"""The official-style code that ours is timed against."""
