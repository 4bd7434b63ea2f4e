# A task with a grasp, on two cores: the arm picks up a cube and holds it at a goal in the air.
data:
  pickcube:
    record: maniskill:PickCube-v1
    episodes: 800
    simulator: {extra_state: true, light_meshes: true}
train: {recipe: tiny-grasp, workers: 2}
eval: {suite: pickcube}
