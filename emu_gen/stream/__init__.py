"""The token language, in plain Python."""
