"""Ray: connecting to it, and the training, search and extraction that run on its workers."""
