"""Many prompts into one folder, resumably, on one process or on many."""
