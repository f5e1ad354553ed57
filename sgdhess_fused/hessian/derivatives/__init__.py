"""Second derivatives of common layers, in fewer passes over memory than autograd's own."""
