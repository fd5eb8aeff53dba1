"""Links: edges as examples, each described by the evidence that the rest of the graph gives for it."""
