# Meta-World's ten tasks of MT10, with the camera and the pictures of lerobot/metaworld_mt50.
tasks:
  - gym:metaworld/reach-v3
  - gym:metaworld/push-v3
  - gym:metaworld/pick-place-v3
  - gym:metaworld/door-open-v3
  - gym:metaworld/drawer-open-v3
  - gym:metaworld/drawer-close-v3
  - gym:metaworld/button-press-topdown-v3
  - gym:metaworld/peg-insert-side-v3
  - gym:metaworld/window-open-v3
  - gym:metaworld/window-close-v3
episodes: 50
