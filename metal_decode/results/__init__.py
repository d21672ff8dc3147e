"""Benchmark records: their schema, statistics, validity checks and reports."""
