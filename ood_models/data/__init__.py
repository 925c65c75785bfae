"""Images: where they come from, how they decode and how they are split."""
