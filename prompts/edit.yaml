# emu-gen edit --config prompts/edit.yaml
prompt: Turn the circle into a ripe tomato and the square into a ceramic tile, on a kitchen table.
image: shapes.png
