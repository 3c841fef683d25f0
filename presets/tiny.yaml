# ViT-Ti/16 at depth 4, on 128 px. Learns in minutes on two cores.
# A preset holds only what differs from the defaults, and this one is the defaults.
