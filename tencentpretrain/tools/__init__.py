"""The commands in scripts/ that work with a finished model."""
