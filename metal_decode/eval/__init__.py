"""Accuracy checks: `verify`, perplexity, and token traces."""
