"""Ways to shorten a Mac's first-run check, for tests of one of its parts."""

from metal_decode.engine.autotune import first_run, search
from metal_decode.utils.diagnostics import Check


def made_up_times(monkeypatch):
    """Every race is a tie."""
    monkeypatch.setattr(search, "pass_ms", lambda *given: 1.0)
    monkeypatch.setattr(search, "attention_ms", lambda *given: 1.0)
    monkeypatch.setattr(search, "batch_invariant_widths", lambda *given: [1])


def skip_type_checks(monkeypatch):
    monkeypatch.setattr(first_run.selftest, "check_type", lambda *given: [])
    monkeypatch.setattr(first_run.selftest, "check_steps", lambda *given: Check("none", 0, 1, True))
