"""Local defects: scoring each patch of an image, and showing where the scores are high."""
