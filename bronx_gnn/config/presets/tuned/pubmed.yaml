# The best of 26 trials with components, rounded. It kept its lead on three fresh seeds.
model:
  components: 16
  width: 64
  heads: 2
  edge_scale: 0.93
  input_dropout: 0.28
  node_dropout: 0.37
  output_dropout: 0.073
diffusion:
  time: 15.0
  source: 1.3
  symmetric: true
  tolerance: 0.01
train:
  epochs: 160
  samples: 2
  learning_rate: 0.035
  edge_learning_rate: 0.0001
  weight_decay: 0.0046
  kl_weight: 0.00082
  consistency: 1.8
  consistency_temperature: 0.86
  distillation: 0.45
  agreement: 0.3
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
