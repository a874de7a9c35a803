"""Benchmarks. `python -m bench` runs them; docs/benchmarks.md explains them."""
