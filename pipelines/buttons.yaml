# A policy that follows subtasks, on two cores. `embodia train planner` can learn from the same data set.
data:
  buttons:
    record: maniskill:PressButtons-v1
    episodes: 250
    simulator: {light_meshes: true}
train:
  recipe: tiny-grasp
  set:
    data.subtasks: 0.5  # the other half of the samples get the whole task
    steps: 1200
    save_untrained: false
eval:
  suite: buttons
  planner: simulator
  set: {planner.interval: 0.3}
