# Chosen on the validation nodes of splits 10 to 18.
model:
  components: 64
  evidence: true
  width: 64
  heads: 2
  edge_scale: 2.0
  input_dropout: 0.3
  node_dropout: 0.6
  output_dropout: 0.35
diffusion:
  time: 2.7
  source: 0.65
  symmetric: false
  tolerance: 0.01
train:
  epochs: 400
  patience: 200
  samples: 2
  learning_rate: 0.05
  edge_learning_rate: 0.01
  weight_decay: 8.0e-05
  kl_weight: 3.0e-06
  consistency: 0.6
  consistency_temperature: 0.65
  distillation: 0.55
  agreement: 2.0
  averaging: 0.9
  monitor: val/brier
eval:
  every: 20
  validation_samples: 4
  samples: 16
