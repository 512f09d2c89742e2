"""The shipped configs. This file makes the directory a package, so that the wheel includes it."""
