"""Rendering of labels, anomaly scores and text."""
