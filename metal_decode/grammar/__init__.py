"""Structured output: grammars for JSON schemas and tool calls, and the token masks that enforce them."""
