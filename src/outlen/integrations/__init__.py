"""Plug-ins that give each request a priority inside another scheduler. docs/schedulers.md has the settings."""
