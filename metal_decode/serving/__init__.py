"""What the API, the command line and the server share: input processing, and a session with a loaded model."""
