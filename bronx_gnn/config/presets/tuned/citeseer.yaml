# Set by hand. On fresh seeds its validation score beat the best of 56 trials of `bronx tune`.
model:
  width: 32
  heads: 4
  edge_scale: 3.0
  input_dropout: 0.5
  node_dropout: 0.5
  output_dropout: 0.5
diffusion:
  time: 5.0
  source: 1.0
  symmetric: true
  tolerance: 0.01
train:
  epochs: 300
  samples: 2
  learning_rate: 0.01
  edge_learning_rate: 0.003
  weight_decay: 0.005
  kl_weight: 1.0e-05
  consistency: 1.0
  consistency_temperature: 0.5
  distillation: 1.0
  agreement: 1.0
  monitor: val/brier
