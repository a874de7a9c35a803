"""The data and the tables of the accuracy benchmarks."""
