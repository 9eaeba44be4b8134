"""A file of rows, whatever its format: Parquet, JSON, JSON Lines or CSV."""
