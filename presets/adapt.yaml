# The recipe that `pretrain --init` lays over a preset, so that the ViT keeps what it knows.
learning_rate: 1.0e-4
adapt:
  frozen_share: 0.1
  layer_decay: 0.9
  anchor: 10
