# Two steps that only the picture tells, for planners: a card names the button to press, and then the next.
tasks: [maniskill:PressButtons-v1]
episodes: 50
end_at_success: true
simulator:
  steps: 36  # the expert needs about 12, and a planner's answers take some more
  light_meshes: true
  rebuild: false
  block: 10  # a planner answers a block's questions in one batch
