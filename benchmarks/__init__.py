"""Commands that measure Baton. Run each with `python -m benchmarks.NAME`."""
