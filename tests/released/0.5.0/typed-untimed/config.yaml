version: 5
seed: 0
data:
  source: tables
  task: classification
  positive: null
  unknown_nodes: error
  split_seed: 0
  features: auto
  scaling: auto
  label_input: 0.5
  noise_keys: id
tables:
  edges: null
  nodes: null
  label: label
  id: null
  feature_file: null
  feature_columns:
  - score
  - price
  - colour
  drop_columns: []
  categorical: []
  text: []
  node_type: null
  split: null
  time: null
  val_from: null
  test_from: null
  edge_columns: []
  edge_weight: null
  edge_type: null
  edge_features:
  - amount
  - channel
  edge_time: null
  directed: false
  unlabelled: []
  decimal: auto
  encoding: auto
  delimiter: auto
  header: auto
partition:
  parts: 2
halo:
  mode: exact
  size: 0.5
  candidates: 1.0
model:
  kind: bronx
  members: 1
  blocks: 2
  block_time: 2.0
  norm: layer
  feature_norm: false
  bins: 16
  components: 0
  width: 8
  heads: 4
  edge_channels: 4
  edge_scale: 1.0
  likeness: false
  input_dropout: 0.0
  node_dropout: 0.5
  output_dropout: 0.2
  edge_dropout: 0.2
  readout: linear
diffusion:
  solver: series
  backend: auto
  time: 5.0
  source: 1.0
  symmetric: false
  tolerance: 0.001
  states: float32
train:
  epochs: 4
  samples: 1
  parts_per_step: 4
  learning_rate: 0.01
  edge_learning_rate: 0.01
  rate_warmup: 10
  averaging: 0.9
  cooldown: 0.5
  weight_decay: 0.0
  kl_weight: 1.4e-05
  consistency: 0.0
  consistency_temperature: 0.5
  distillation: 0.5
  agreement: 0.0
  reconstruction: 0.0
  warmup: 30
  class_weights: none
  monitor: val/nll
  patience: 40
  checkpoint_seconds: 60.0
  cache_gb: 0.25
eval:
  every: 2
  validation_samples: 2
  samples: 16
  coverage: 0.6
  conformal: marginal
  conformal_share: 0.33
  threshold: null
  drift: warn
  tolerance: 0.01
