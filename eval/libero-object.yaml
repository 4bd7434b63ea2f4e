# LIBERO-Object under NVIDIA's protocol. It needs the extra `libero`: see docs/guides/libero.md.
tasks:
  - libero:libero_object/pick_up_the_alphabet_soup_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_cream_cheese_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_salad_dressing_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_bbq_sauce_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_ketchup_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_tomato_sauce_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_butter_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_milk_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_chocolate_pudding_and_place_it_in_the_basket
  - libero:libero_object/pick_up_the_orange_juice_and_place_it_in_the_basket
episodes: 50
seed: 0  # seeds 0 to 49 are the benchmark's start states
