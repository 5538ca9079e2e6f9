"""Pictures and other files."""
