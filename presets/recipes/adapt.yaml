# For `pretrain --init`: the ViT keeps what it knows. These settings win over a size's.
epochs: 20
learning_rate: 3.0e-4
drop_path: 0
muon: false
adapt:
  frozen_share: 0.05
  trained_blocks: 4
  layer_decay: 0.9
loss:
  content: 0.1
  salience: 10
  focus: 10
  distil: 10
data:
  jitter: 0.4
  reframing: 0
  shuffled_clips: 0
  content_frames_per_pair: 2
