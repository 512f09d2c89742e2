"""Anomaly scores, their fitting and their calibration."""
