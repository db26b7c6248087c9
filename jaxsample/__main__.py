"""Run the four classic experiments, and exit with 1 if an estimate is out of tolerance."""

import sys

from jaxsample import experiments

if __name__ == "__main__":
    sys.exit(0 if experiments.run_experiments(experiments.make_classic_experiments()) else 1)
