- a red circle
- prompt: a yellow square above a purple triangle
  seed: 7
- prompt: a green square left of a purple triangle
  task: story
  id: shapes
