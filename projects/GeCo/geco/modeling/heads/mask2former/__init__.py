"""Mask2Former's head, with its matching and losses.

Shapes: Q queries, L predictions, T target masks, P sampled points.
"""
