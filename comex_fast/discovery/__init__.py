"""Finds classes among features. It takes arrays, and knows neither files nor settings."""
