"""The benchmark of speculative decoding, which times answers to real prompts."""
