"""A finished detector: saving it, loading it anywhere, and scoring images with it."""
