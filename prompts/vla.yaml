# emu-gen generate --config prompts/vla.yaml
# Add `image: FILE` to start from a photo of your robot's workspace.
task: vla
prompt: >-
  A robot arm stands at a table with a cup, a plate and a tray. Put the cup and then the plate on
  the tray, and show the scene after each step.
max_images: 4
