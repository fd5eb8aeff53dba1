# The lowest validation NLL on one seed, among nine settings.
data: {scaling: none}
model: {width: 64}
diffusion: {time: 2}
train: {epochs: 400, samples: 1, consistency: 0, edge_learning_rate: 1.0e-4}
