"""How large an input may be. Each limit is far above real use, and docs/importing.md states it."""

MAX_RECORD = 64 * 2**20
"""Characters in one line, one CSV row or one item of a JSON list."""
MAX_DEPTH = 100
"""Levels of nesting in JSON."""
