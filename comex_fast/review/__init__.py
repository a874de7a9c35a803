"""The review: what a user says about a run's photos, and the page on which they say it."""
