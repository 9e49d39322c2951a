"""Readers that turn directories, archives, npz and parquet files and packs into streams of problems."""
