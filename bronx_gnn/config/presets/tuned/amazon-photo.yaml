# The best of 16 trials of `bronx tune`, rounded.
model:
  width: 32
  heads: 2
  edge_scale: 4.2
  input_dropout: 0.39
  node_dropout: 0.75
  output_dropout: 0.2
diffusion:
  time: 5.9
  source: 0.49
  symmetric: false
  tolerance: 0.01
train:
  epochs: 200
  samples: 2
  learning_rate: 0.039
  edge_learning_rate: 0.0055
  weight_decay: 0.00013
  kl_weight: 1.8e-06
  consistency: 0.81
  consistency_temperature: 0.71
  distillation: 0.14
  agreement: 1.0
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
