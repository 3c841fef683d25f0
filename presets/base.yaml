# The paper's production model: ViT-B/16, with a projector of 8192.
recipe: scratch
batch_size: 64
learning_rate: 3.0e-4
head_learning_rate: 6.0e-4
drop_path: 0.2
checkpoint_every: 1000
evaluate_every: 1000
log_every: 50
model:
  image_size: 224
  width: 768
  depth: 12
  heads: 12
  flow_width: 128
  projector_width: 8192
data:
  known_share: 0.5
  reads_per_pair: 0.5
  clip_frames: 6
  max_gap_seconds: 0.3
  view_size: 96
  content_frames_per_pair: 2
finetune:
  heads:
    fast_width: 256
