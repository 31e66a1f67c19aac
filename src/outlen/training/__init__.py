"""Fit, tune, export and track."""
