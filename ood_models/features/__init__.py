"""What is read from a network for each image, and the Parquet cache that holds it."""
