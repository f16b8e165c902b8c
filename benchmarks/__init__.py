"""Measurements of jax_kt beside its peers. Run `python .ci/task.py benchmarks --help`."""

import os

# goodpoints.jax draws progress bars.
os.environ["TQDM_DISABLE"] = "1"
