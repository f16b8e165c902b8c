"""Read samples and make coresets for tests of the input layer, without compiling the engine."""

import numpy as np

import jax_kt as kt
from jax_kt._input.pipeline import open_sample, read_sample


def read_input(samples, **options):
    return read_sample(open_sample(samples, **options))


def get_matrix(table):
    return np.concatenate(table.load_leaves().leaves, axis=1)


def list_labels(samples, **options):
    return read_input(samples, **options).table.labels


def make_coreset(samples, indices, **options):
    """The coreset that `thin` would return if it selected `indices`."""
    sample = read_input(samples, **options)
    return kt.Coreset(
        indices=np.asarray(indices),
        weights=np.full(len(indices), 1 / len(indices)),
        kernel=kt.Gaussian(),
        draws=sample.table.draws,
        sample_shape=sample.table.sample_shape,
        input_weights=sample.weights,
        names=sample.table.names,
    )
