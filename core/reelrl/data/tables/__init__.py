"""Read Parquet, JSON, JSON Lines and CSV files through one Table interface."""
