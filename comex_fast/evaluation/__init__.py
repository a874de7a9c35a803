"""Scores answers against true labels, beside baselines and published figures."""
