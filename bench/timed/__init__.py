"""The timed cases, and what they share."""
