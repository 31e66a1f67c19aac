"""Metrics, baselines and verdicts."""
