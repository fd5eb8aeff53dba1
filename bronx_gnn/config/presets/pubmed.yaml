# The lower validation NLL on one seed, of two settings.
data: {scaling: standard}
model: {heads: 4}
diffusion: {time: 6}
train: {epochs: 300, samples: 2, edge_learning_rate: 1.0e-4, weight_decay: 3.0e-2}
