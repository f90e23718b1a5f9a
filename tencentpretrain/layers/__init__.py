"""Building blocks on flat [T, D] streams. Attribute names are the original's checkpoint keys."""
