# The best of 23 trials of `bronx tune`, rounded.
model:
  components: 16
  width: 16
  heads: 2
  edge_scale: 1.3
  input_dropout: 0.39
  node_dropout: 0.32
  output_dropout: 0.027
diffusion:
  time: 17.0
  source: 0.78
  symmetric: true
  tolerance: 0.01
train:
  epochs: 160
  samples: 2
  learning_rate: 0.02
  edge_learning_rate: 4.4e-05
  weight_decay: 0.0033
  kl_weight: 0.0017
  consistency: 1.2
  consistency_temperature: 0.88
  distillation: 0.072
  agreement: 0.3
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
