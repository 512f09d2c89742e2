"""Class lists: benchmark label spaces, merging and flipping."""
