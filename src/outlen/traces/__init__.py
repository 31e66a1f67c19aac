"""The trace record and its file formats."""
