"""Prediction and metrics, from features."""
