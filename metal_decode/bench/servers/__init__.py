"""`compare --server`: races OpenAI-compatible servers, our own among them, by one client's clock."""
