"""Finding and listing images: built-in datasets, folders, CSV lists and Parquet files."""
