"""Fine-tuning, on the Qwen3 of transformers and on PEFT. `run.train` is the way in."""
