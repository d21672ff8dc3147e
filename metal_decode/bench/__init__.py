"""The benchmark: times our engine and its peers in interleaved rounds, and describes the host."""
