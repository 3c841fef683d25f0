# Trains flow on generated scenes. benchmarks/starter.py makes the packaged model with it.
recipe: scratch
steps: 2200
batch_size: 8
learning_rate: 7.0e-4
weight_decay: 0.02
warmup: 0.03
log_every: 25
evaluate_every: 1100
model:
  image_size: 224
  salience: false
  projector_width: 0
data:
  generated: true
  crop_size: 144
  known_share: 0.92
  max_jump: 0.3
refiner:
  repeats: 2
loss:
  content: 0
  occlusion_start: 0
  photometric: 0.1
  smoothness: 0.05
  backward: 0.01
