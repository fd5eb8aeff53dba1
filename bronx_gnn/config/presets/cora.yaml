# The lowest mean validation NLL over two seeds, among eight settings.
model: {width: 64}
train: {samples: 2, edge_learning_rate: 3.0e-4, weight_decay: 1.0e-3}
