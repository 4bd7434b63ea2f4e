# From Meta-World's scripted expert to a policy that opens a drawer, on two cores.
data:
  drawer:
    record: gym:metaworld/drawer-open-v3
    episodes: 60
    simulator: &small_pictures
      kwargs: {observation_width: 64, observation_height: 64, fast_rendering: true}
train:
  recipe: tiny
  set: {steps: 800, save_every: 800, policy.execute: 4}
  workers: 1
eval:
  suite: metaworld
  set:
    tasks: [gym:metaworld/drawer-open-v3]
    simulator: *small_pictures
    simulator.steps: 200  # the expert takes about 90
