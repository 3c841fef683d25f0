# ViT-Ti/16 at depth 4, on 128 px. Learns in minutes on two cores.
# A preset holds only what differs from the defaults, which have this model's shape.
mimetic_init: true
muon: true
model:
  # From random weights its tokens match too poorly to guide the refiner. `--init` turns this on.
  global_matching: false
data:
  jitter: 0.05
