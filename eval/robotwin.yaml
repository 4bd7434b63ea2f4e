# RoboTwin 2's own protocol. It needs a RoboTwin installation: see docs/guides/robotwin.md.
# Any of its 50 tasks can be listed, as in --set 'tasks=[robotwin:lift_pot, robotwin:click_bell]'.
tasks: [robotwin:stack_blocks_two]
variations: [clean, randomised]
episodes: 100
seed: 10000  # the episodes of RoboTwin's own `--seed 0`
timeout: 600  # starting a scene can include its expert's try, and cuRobo's warm-up
simulator:
  instructions: {clean: seen, randomised: unseen}
