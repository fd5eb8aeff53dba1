# The paper's model: no source term, no node dropout and no consistency term.
diffusion: {source: 0}
model: {node_dropout: 0}
train: {consistency: 0}
