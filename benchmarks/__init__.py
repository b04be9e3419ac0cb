"""Benchmarks. Run one with `python3 tasks.py bench NAME`."""
