# Chosen on the validation nodes with data.features=none. Untuned on the real features.
data: {label_input: 0.6}
halo: {size: 1}
model: {width: 64, heads: 4, edge_scale: 1, readout: mlp, input_dropout: 0, node_dropout: 0, output_dropout: 0.1}
diffusion: {time: 4, source: 0, symmetric: true, tolerance: 0.02}
train:
  epochs: 40
  patience: 0
  learning_rate: 0.02
  edge_learning_rate: 0.005
  cooldown: 0.4
  samples: 1
  consistency: 0
  weight_decay: 1.0e-5
  kl_weight: 1.0e-4
eval: {every: 10, validation_samples: 1, samples: auto}
