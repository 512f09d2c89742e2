"""Public benchmarks, in their publishers' layouts."""
