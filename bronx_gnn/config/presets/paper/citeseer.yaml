# The best of 23 trials of `bronx tune --preset paper`, rounded.
model:
  width: 32
  heads: 4
  edge_scale: 2.0
  input_dropout: 0.71
  output_dropout: 0.39
diffusion:
  time: 3.6
  tolerance: 0.01
train:
  epochs: 300
  samples: 2
  learning_rate: 0.0035
  edge_learning_rate: 0.003
  weight_decay: 0.0027
  kl_weight: 1.1e-06
  monitor: val/brier
