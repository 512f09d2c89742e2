"""Validating and measuring datasets."""
