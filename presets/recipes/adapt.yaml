# For `pretrain --init`: the ViT keeps what it knows. These settings win over a size's.
epochs: 20
learning_rate: 6.0e-5
warmup: 0.1
drop_path: 0
muon: false
adapt:
  frozen_share: 0.05
  layer_decay: 0.85
loss:
  content: 0.1
  salience: 300
  focus: 10
  gram: 10
  order: 2
  progress: 2
  jepa: 5
  dense: 1
  feature_prediction: 0 # `jepa` and `dense` teach the patches
  feature_spread: 0
data:
  jitter: 0.4
  reframing: 0.3
  shuffled_clips: 384
  reads_per_pair: 0.75
  flow_share: 0.5 # the refiner is trained already, and the ViT's tokens already match
  content_frames_per_pair: 3
