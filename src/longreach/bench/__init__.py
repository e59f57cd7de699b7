"""Benchmarks. Each returns plain data, which its command prints."""
