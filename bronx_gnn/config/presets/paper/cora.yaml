# The best of 18 trials of `bronx tune --preset paper`, rounded.
model:
  width: 32
  heads: 4
  edge_scale: 3.0
  input_dropout: 0.5
  output_dropout: 0.5
diffusion:
  time: 8.0
  tolerance: 0.01
train:
  epochs: 300
  samples: 2
  learning_rate: 0.01
  edge_learning_rate: 0.001
  weight_decay: 0.003
  kl_weight: 0.001
  monitor: val/brier
