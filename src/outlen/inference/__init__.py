"""Loading a version, checking it, predicting with it and following an alias."""
