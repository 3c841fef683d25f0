# For `pretrain --init` with `--teacher`. These settings win over a size's.
learning_rate: 1.0e-3
epochs: 160
drop_path: 0
mimetic_init: true
muon: true
adapt:
  frozen_share: 0.05
  layer_decay: 0.9
loss:
  content: 0
  salience: 1000
  focus: 30
  distil: 30
data:
  jitter: 0.15
  reframing: 0.3
  shuffled_clips: 384
  content_frames_per_pair: 8
