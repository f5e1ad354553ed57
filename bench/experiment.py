"""The command of the training experiments: `python bench/experiment.py --help`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))  # for the ResNets
    try:
        from experiments.command import main

        main()
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is not installed. In the clone, run: pip install ".[bench]"')
