"""From a graph of nodes to a schedule: lowering, folding, choosing kernels, fusing and laying out."""
