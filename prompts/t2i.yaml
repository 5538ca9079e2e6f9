# emu-gen generate --config prompts/t2i.yaml
prompt: >-
  A small bakery at dawn, seen from the wet street. Warm light falls on trays of bread, and a
  chalkboard by the door says "Fresh at six".
aspect: 3:2
