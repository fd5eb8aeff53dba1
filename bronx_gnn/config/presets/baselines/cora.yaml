# The usual scaling and weight decay for this graph. Not searched.
data: {scaling: row}
train: {weight_decay: 5.0e-4}
