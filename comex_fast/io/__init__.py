"""Files, tables and progress bars, for every layer."""
