"""The queue and KV-cache simulators."""
