"""A frozen vision transformer with adapters."""
