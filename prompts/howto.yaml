# emu-gen generate --config prompts/howto.yaml
task: howto
prompt: How do I repot a houseplant? Show each step.
max_images: 5
