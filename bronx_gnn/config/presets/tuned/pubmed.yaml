# The settings of Feng et al. (2020) for this graph, with our diffusion in place of their hops. Chosen by validation NLL.
data: {scaling: row}
model:
  feature_norm: true
  width: 32
  heads: 1
  edge_scale: 1.0
  input_dropout: 0.6
  node_dropout: 0.5
  output_dropout: 0.8
diffusion:
  time: 5.0
  source: 1.0
  symmetric: true
  tolerance: 0.05
train:
  epochs: 200
  patience: 100
  samples: 4
  learning_rate: 0.2
  edge_learning_rate: 0.001
  weight_decay: 5.0e-04
  kl_weight: 1.0e-05
  consistency: 1.0
  consistency_temperature: 0.2
  distillation: 0.0
  agreement: 0.0
  warmup: 0
  monitor: val/nll
eval:
  every: 5
  validation_samples: 2
  samples: 16
