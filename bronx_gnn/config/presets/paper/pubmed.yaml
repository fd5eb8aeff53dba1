# The best of 11 trials of `bronx tune --preset paper`, rounded.
model:
  width: 16
  heads: 2
  edge_scale: 3.7
  input_dropout: 0.7
  output_dropout: 0.48
diffusion:
  time: 8.9
  tolerance: 0.01
train:
  epochs: 160
  samples: 2
  learning_rate: 0.013
  edge_learning_rate: 0.0003
  weight_decay: 0.0024
  kl_weight: 0.00079
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
