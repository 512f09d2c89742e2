"""Studies over seeds and token analysis, used only by their commands."""
