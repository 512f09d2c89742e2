"""`geco study`: variants of a config over seeds, compared with a baseline."""
