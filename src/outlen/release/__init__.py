"""Publishing a version, and deciding whether it may take over an alias."""
