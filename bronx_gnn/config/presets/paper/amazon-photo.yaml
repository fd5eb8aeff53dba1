# The best of 4 trials of `bronx tune --preset paper`, rounded.
model:
  width: 32
  heads: 2
  edge_scale: 0.52
  input_dropout: 0.24
  output_dropout: 0.33
diffusion:
  time: 1.6
  tolerance: 0.01
train:
  epochs: 200
  samples: 2
  learning_rate: 0.02
  edge_learning_rate: 1.9e-05
  weight_decay: 1.0e-05
  kl_weight: 2.4e-05
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
