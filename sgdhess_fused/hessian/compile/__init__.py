"""`compile_loss`: the forward pass, the gradient and the Hessian product as one graph."""
