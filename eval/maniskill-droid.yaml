# The same four tasks with DROID's embodiment, so that a DROID policy runs in them unchanged.
tasks:
  - maniskill-droid:PushCube-v1
  - maniskill-droid:PullCube-v1
  - maniskill-droid:PickCube-v1
  - maniskill-droid:StackCube-v1
episodes: 50
