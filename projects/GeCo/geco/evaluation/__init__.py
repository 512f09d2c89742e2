"""Evaluators, and the loop that runs them on datasets."""
