"""Text to ids and back: tokenizers, the streaming decoder and chat templates."""
