version: 9
seed: 0
data:
  source: tables
  task: classification
  positive: null
  unknown_nodes: error
  split_seed: 0
  features: auto
  scaling: standard
  label_input: 0.0
  noise_keys: id
tables:
  database: null
  layout:
  - name: orders
    id: null
    time: null
    keys:
    - column: user_id
      table: users
      to: null
    categories:
    - user_id
    left_out: []
  - name: users
    id: id
    time: null
    keys: []
    categories: []
    left_out: []
  edges: null
  nodes: null
  examples: null
  example_ids: []
  label: label
  id: null
  links: null
  feature_file: null
  feature_columns: []
  drop_columns: []
  categorical: []
  text: []
  node_type: null
  split: null
  time: null
  val_from: null
  test_from: null
  observe: '0'
  as_of: null
  neighbours: 6
  hops: 2
  edge_columns: []
  edge_weight: null
  edge_type: null
  edge_features: []
  outcomes: []
  edge_time: null
  directed: false
  unlabelled: []
  classes: []
  decimal: auto
  encoding: auto
  delimiter: auto
  header: auto
partition:
  parts: 1
halo:
  mode: exact
  size: 0.5
  candidates: 1.0
model:
  kind: bronx
  own_modules: every_block
  members: 1
  blocks: 2
  block_time: 2.0
  norm: layer
  feature_norm: false
  bins: 2
  components: 0
  width: 8
  heads: 4
  edge_channels: 4
  edge_scale: 1.0
  evidence: false
  trees: auto
  likeness: false
  input_dropout: 0.0
  amount_dropout: 0.0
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
  parts_per_step: auto
  learning_rate: 0.01
  edge_learning_rate: 0.01
  rate_warmup: 10
  averaging: 0.9
  cooldown: 0.5
  weight_decay: 0.0
  sparsity: 0.0
  kl_weight: 4.5e-05
  consistency: 0.0
  consistency_temperature: 0.5
  distillation: 0.5
  agreement: 0.0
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
  conformal: auto
  conformal_share: 0.33
  threshold: null
  drift: warn
  tolerance: 0.01
