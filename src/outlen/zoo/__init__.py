"""Manifests, storage and cards of published models."""
