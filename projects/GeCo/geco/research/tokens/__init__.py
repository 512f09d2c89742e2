"""`geco tokens`: how training changed the backbone's tokens."""
