"""Finding, checking, loading and converting checkpoints."""
