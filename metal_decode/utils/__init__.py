"""Helpers that know nothing about models: files, machine limits, progress, diagnostics and the sandbox process."""
