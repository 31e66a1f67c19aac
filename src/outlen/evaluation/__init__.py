"""Metrics, baselines, queue simulation and the report."""
