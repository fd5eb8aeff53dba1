# From 39 trials of `bronx tune`, and about 25 settings on splits 10 to 13.
# Of four finalists it had the lowest Brier score on splits 14 to 19.
model:
  width: 64
  heads: 2
  edge_scale: 2.8
  input_dropout: 0.79
  node_dropout: 0.097
  output_dropout: 0.38
diffusion:
  time: 1.9
  source: 0.95
  symmetric: true
  tolerance: 0.01
train:
  epochs: 160
  samples: 1
  learning_rate: 0.04
  edge_learning_rate: 0.0021
  weight_decay: 0.00088
  kl_weight: 1.4e-05
  consistency: 0.15
  consistency_temperature: 0.5
  distillation: 0.85
  agreement: 1.0
  averaging: 0.9
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
