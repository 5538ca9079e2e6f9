# emu-gen generate --config prompts/demo.yaml
model: demo
prompt: a yellow square above a purple triangle
n: 4
seed: 1
