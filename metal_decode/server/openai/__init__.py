"""The request and response schemas of OpenAI's API."""
