"""The torch.optim protocol, once, and a short file per rule."""
