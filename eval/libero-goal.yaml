# LIBERO-Goal under NVIDIA's protocol. It needs the extra `libero`: see docs/guides/libero.md.
tasks:
  - libero:libero_goal/open_the_middle_drawer_of_the_cabinet
  - libero:libero_goal/put_the_bowl_on_the_stove
  - libero:libero_goal/put_the_wine_bottle_on_top_of_the_cabinet
  - libero:libero_goal/open_the_top_drawer_and_put_the_bowl_inside
  - libero:libero_goal/put_the_bowl_on_top_of_the_cabinet
  - libero:libero_goal/push_the_plate_to_the_front_of_the_stove
  - libero:libero_goal/put_the_cream_cheese_in_the_bowl
  - libero:libero_goal/turn_on_the_stove
  - libero:libero_goal/put_the_bowl_on_the_plate
  - libero:libero_goal/put_the_wine_bottle_on_the_rack
episodes: 50
seed: 0  # seeds 0 to 49 are the benchmark's start states
