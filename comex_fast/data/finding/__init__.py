"""Which pictures a run has, and their classes: data sets, folders, CSV files and what Python callers hand over."""
