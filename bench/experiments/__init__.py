"""Training experiments: does the Hessian term pay? `bench/experiment.py` is their command."""
