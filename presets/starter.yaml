# Makes the model that ships in the package, from generated scenes: medosjepa pretrain --preset starter
steps: 16000
batch_size: 24
learning_rate: 7.0e-4
head_learning_rate: 2.0e-3
weight_decay: 0.02
warmup: 0.03
checkpoint_every: 2000
evaluate_every: 2000
log_every: 100
model:
  image_size: 224
  depth: 6
data:
  generated: true
  known_share: 0.92
  max_jump: 0.3
  content_frames_per_pair: 3
  view_size: 112
refiner:
  finest_stride: 1
  repeats: 2
  relative_error: true
loss:
  content: 0.02
  occlusion_start: 0
  photometric: 0.1
  smoothness: 0.05
  backward: 0.01
