"""Sliding-window and tiled inference on images of any size."""
