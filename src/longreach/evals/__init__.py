"""Measures models, and compares architectures, with error bars."""
