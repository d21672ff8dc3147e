"""Counts the Apple M1 instructions of the Metal matvec kernels, without a Mac. docs/metal.md has the method."""
