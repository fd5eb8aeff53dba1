# The lowest mean validation NLL over two seeds, among edge_learning_rate 1e-3 and 1e-4 with weight_decay 5e-4 and 2e-4.
train: {edge_learning_rate: 1.0e-4, weight_decay: 2.0e-4}
