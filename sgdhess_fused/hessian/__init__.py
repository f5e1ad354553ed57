"""The Hessian term: all of the autograd work. Knows nothing of backends or optimizer state."""
