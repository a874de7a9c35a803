"""Networks from pictures to features: from scratch, from a hub, or the caller's module."""
