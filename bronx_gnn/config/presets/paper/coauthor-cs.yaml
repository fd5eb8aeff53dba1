# The best of 9 trials of `bronx tune --preset paper`, rounded.
model:
  width: 64
  heads: 2
  edge_scale: 0.34
  input_dropout: 0.25
  output_dropout: 0.12
diffusion:
  time: 1.3
  tolerance: 0.01
train:
  epochs: 160
  samples: 1
  learning_rate: 0.015
  edge_learning_rate: 0.00038
  weight_decay: 0.00011
  kl_weight: 7.4e-05
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
