"""Locating and pairing a dataset's files, and interpreting its description."""
