# emu-gen generate --config prompts/story.yaml
task: story
prompt: >-
  Tell an illustrated story about a lighthouse keeper's cat who must keep the lamp burning through
  a night of storm.
max_images: 5
