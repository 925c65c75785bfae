"""One training loop and the objectives that it serves. It runs with or without Ray."""
