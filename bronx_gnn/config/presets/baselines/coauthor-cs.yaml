# Less decay and fewer hops, as suited BRONX on this graph's validation nodes. Not searched.
train: {weight_decay: 1.0e-4}
diffusion: {time: 2}
