# emu-gen generate --config prompts/explore.yaml
# Add `image: FILE` to start from a place of your own.
task: explore
prompt: >-
  Start at the door of an old glasshouse full of palms. Walk down the middle path, turn left at the
  pond, and climb the iron stairs.
max_images: 5
