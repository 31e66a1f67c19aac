"""The recording proxy and its admission queue."""
