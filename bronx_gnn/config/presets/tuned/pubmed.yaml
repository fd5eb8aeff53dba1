# The best of 176 trials with components, rounded, on a longer schedule. It had the lowest Brier score on five fresh seeds.
model:
  components: 20
  width: 16
  heads: 1
  edge_scale: 2.1
  input_dropout: 0.28
  node_dropout: 0.49
  output_dropout: 0.12
  readout: mlp
diffusion:
  time: 6.5
  source: 1.3
  symmetric: true
  tolerance: 0.01
train:
  epochs: 400
  patience: 200
  samples: 2
  learning_rate: 0.1
  edge_learning_rate: 0.00016
  averaging: 0.9
  weight_decay: 0.012
  kl_weight: 0.001
  consistency: 1.3
  consistency_temperature: 0.37
  distillation: 0.1
  agreement: 0.0
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
