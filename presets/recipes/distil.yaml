# For `pretrain --teacher`. These settings win over a size's.
learning_rate: 1.0e-3
epochs: 160
mimetic_init: true
muon: true
loss:
  content: 0
  salience: 1000
  focus: 30
  distil: 30
  order: 4
  progress: 6
data:
  jitter: 0.15
  reframing: 0.3
  shuffled_clips: 384
  content_frames_per_pair: 8
