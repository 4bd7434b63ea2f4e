# The path is from the folder that you run the command in.
tasks: ["isaaclab:examples/isaac_lab/lift_cube.py:LiftCube"]
episodes: 50
