"""Readers of the annotation formats that labeling tools export."""
