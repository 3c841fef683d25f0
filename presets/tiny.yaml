# ViT-Ti/16 at depth 4, on 128 px. Learns in minutes on two cores.
# A preset holds only what differs from the defaults, which have this model's shape. All that
# follows is for random weights, so `--init` leaves it out.
mimetic_init: true
muon: true
# Without these weights, the flow's gradients drown the content's.
loss:
  content: 0.36
  salience: 150
  jumping: 1
  occluded: 1
# Its tokens match too poorly to follow a jump, so it learns short gaps alone, and precisely.
model:
  global_matching: false
refiner:
  error_power: 1
  relative_error: true
data:
  jitter: 0.05
  long_share: 0
  jump_share: 0
