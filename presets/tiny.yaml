# ViT-Ti/16 at depth 4, on 128 px, which is the defaults' shape. Learns in minutes on two cores.
recipe: short
# Trained from random weights, its tokens match too poorly to follow an instrument's jump, so it
# learns short gaps alone. This section and the recipe are left out if `--init` names a model that
# has global matching, or no flow head yet.
without_matching:
  mimetic_init: true
  model:
    global_matching: false
  loss:
    jumping: 1
    occluded: 1
  refiner:
    error_power: 1
    relative_error: true
  data:
    long_share: 0
    jump_share: 0
