"""The self-test, and what a bug report says of the machine."""
