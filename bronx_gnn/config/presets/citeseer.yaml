# The lowest validation NLL on one seed, among four settings.
model: {width: 64}
diffusion: {time: 3}
train: {samples: 2, edge_learning_rate: 1.0e-4}
