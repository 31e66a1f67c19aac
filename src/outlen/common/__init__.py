"""What every layer may use: the classes, the home folder, locks, limits and JSON."""
