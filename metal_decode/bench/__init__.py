"""Measuring: our arm, the peers, interleaved rounds, and the facts about the host."""
