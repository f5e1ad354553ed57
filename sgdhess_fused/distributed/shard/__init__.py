"""`shard`: parameters, gradients and optimizer state cut across ranks, with the exact term."""
