# From your own recordings to a policy. `embodia run` with --dry-run checks the job and says what would run.
# Without it, the job runs; given again, it does only what has changed. Paths start from this file's folder.

data:
  # A name of your choice. Add more like it, to mix data sets.
  teleop:
    # A folder or an address: ALOHA files, ROS bags, LeRobot, RLDS, robomimic, zarr, or tables with videos.
    # `embodia inspect` shows what is in it.
    source: ./recordings
    # The instruction for episodes that have none.
    # task: Fold the towel
    # Where the files do not say which streams are the action and the state, the first run drafts a card.
    # card: teleop.card.yaml
    # Keys of the card, also of one that was worked out from the files.
    # set: {fps: 30, pictures.colour: rgb}

  # A LeRobot v3 data set trains where it lies. With a `weight` for each, data sets take turns by it.
  # earlier: {dataset: ~/datasets/fold, card: fold.card.yaml}

train:
  recipe: own-robot
  # Keys of the recipe. A list makes a run for each value, and they are ranked.
  # set: {optimizer.lr: [2e-4, 5e-4]}
  # For a trial on a CPU, replace the recipe with `tiny`.

# Without a suite, runs are ranked by their error on held-out episodes. A suite needs the same robot.
# eval: {suite: maniskill, select: true}

# The best checkpoint, for another library. `embodia serve` takes it as it is.
# export: {to: diffusers}

# Without this, training takes every GPU of this machine, or of the Ray cluster at RAY_ADDRESS.
# cluster: {nodes: 1, gpus_per_node: 8, gpu: h100}
