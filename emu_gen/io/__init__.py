"""Files, text, option values, the terminal and the launch environment. Loads no torch."""
