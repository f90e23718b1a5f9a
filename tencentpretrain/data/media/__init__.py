"""Images and recordings: finding, decoding and augmenting them. Their libraries load when the first is read."""
