"""Chat templates on the way in; reasoning and tool-call parsing on the way out."""
