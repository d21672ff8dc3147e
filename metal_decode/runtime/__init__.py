"""Running a model: prefill and decode loops, sampling, speculative decoding, prefix caching and scheduling."""
