"""Autotuning on a Mac's first run: check the Metal kernels on this GPU, race them, and cache the result."""
