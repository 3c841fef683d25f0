# The paper's test model: 64 px, patch 8, width 192, depth 4.
recipe: scratch
steps: 400
evaluate_every: 100
model:
  image_size: 64
  patch_size: 8
  projector_width: 256
data:
  view_size: 32
  content_frames_per_pair: 4
