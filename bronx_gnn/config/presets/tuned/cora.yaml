# Set by hand. On fresh seeds its validation score beat the best of 60 trials of `bronx tune`.
model:
  width: 32
  heads: 4
  edge_scale: 3.0
  input_dropout: 0.5
  node_dropout: 0.6
  output_dropout: 0.5
diffusion:
  time: 8.0
  source: 1.0
  symmetric: true
  tolerance: 0.01
train:
  epochs: 500
  samples: 2
  learning_rate: 0.005
  edge_learning_rate: 0.0005
  weight_decay: 0.003
  kl_weight: 0.0001
  consistency: 0.7
  consistency_temperature: 0.5
  distillation: 2.0
  agreement: 0.3
  monitor: val/brier
