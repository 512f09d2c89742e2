"""Benchmarks of GeCo's speed and memory against its peers. Run `make bench ARGS=--help`."""
