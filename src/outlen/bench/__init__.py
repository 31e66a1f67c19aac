"""Timing and load benchmarks."""
