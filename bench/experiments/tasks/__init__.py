"""What is trained: each task is its data, its model, its loss and its scores."""
