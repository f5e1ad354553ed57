"""Every use of a private torch API. `tests/torch_private/` pins the behaviour of each."""
