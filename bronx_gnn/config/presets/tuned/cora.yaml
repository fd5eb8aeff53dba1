# Of the leaders of 385 trials, the one with the lowest Brier score on ten fresh seeds, rounded.
model:
  width: 32
  heads: 8
  edge_scale: 2.7
  input_dropout: 0.76
  node_dropout: 0.41
  output_dropout: 0.27
diffusion:
  time: 5.8
  source: 0.77
  symmetric: false
  tolerance: 0.01
train:
  epochs: 500
  samples: 2
  learning_rate: 0.025
  edge_learning_rate: 0.0002
  averaging: 0.9
  weight_decay: 0.0069
  kl_weight: 0.00065
  consistency: 0.48
  consistency_temperature: 0.35
  distillation: 2.4
  agreement: 0.3
  monitor: val/brier
