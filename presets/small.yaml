# ViT-S/16, for a GPU with under 30 GB.
recipe: scratch
batch_size: 32
learning_rate: 4.0e-4
head_learning_rate: 1.0e-3
drop_path: 0.1
checkpoint_every: 1000
evaluate_every: 1000
log_every: 50
model:
  image_size: 224
  width: 384
  depth: 12
  heads: 6
  flow_width: 128
  projector_width: 2048
data:
  known_share: 0.5
  reads_per_pair: 0.5
  clip_frames: 6
  max_gap_seconds: 0.3
  view_size: 96
  content_frames_per_pair: 4
finetune:
  heads:
    fast_width: 256
