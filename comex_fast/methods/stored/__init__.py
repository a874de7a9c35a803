"""Discovery against targets from clusters of the whole novel set."""
