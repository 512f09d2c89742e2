"""Decoding of image, label and video files."""
