"""Chat: templates that turn messages into a prompt, and parsers for the reasoning and tool calls in the output."""
