# ViT-Ti/16 at depth 4, on 128 px. Learns in minutes on two cores.
# A preset holds only what differs from the defaults, which have this model's shape. All that
# follows is for random weights. `--init` leaves it out, unless its model lacks global matching.
mimetic_init: true
muon: true
# Without these weights, the flow's gradients drown the content's.
loss:
  content: 0.36
  salience: 150
  jumping: 1
  occluded: 1
# Its tokens match too poorly to follow an instrument's jump, so it learns short gaps alone.
model:
  global_matching: false
refiner:
  error_power: 1
  relative_error: true
data:
  jitter: 0.05
  long_share: 0
  jump_share: 0
