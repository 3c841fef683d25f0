# For random weights and a run of minutes.
muon: true
# Without these weights, the flow's gradients drown the content's.
loss:
  content: 0.36
  salience: 150
data:
  jitter: 0.05
