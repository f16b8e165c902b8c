"""Containers, and the errors for invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_kt as kt

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY)
X = reference.draw_normal(100, 3)
STANDARD = kt.StandardThinning()
KERNEL = kt.Gaussian()
LONG = np.broadcast_to(1.0, (10**8, 2))
WIDE = np.broadcast_to(1.0, (10**8, 10**4))


def make_invalid_sample(value):
    x = X.copy()
    x[42, 1] = value
    return x


def test_take_keeps_structure_types_and_dtypes():
    samples = {
        "a": X.reshape(100, 3, 1) + 1e9,
        "b": (jnp.arange(100, dtype=jnp.int8), np.arange(100) % 2 == 0),
        "c": list(range(100)),
    }
    original = samples["a"].copy()
    coreset = kt.thin(KEY, samples, 4, method=STANDARD)
    taken = coreset.take(samples)
    rows = [24, 49, 74, 99]
    np.testing.assert_array_equal(taken["a"], original[rows], strict=True)
    np.testing.assert_array_equal(samples["a"], original)
    assert isinstance(taken["b"][0], jax.Array) and taken["b"][0].dtype == jnp.int8
    assert taken["b"][1].dtype == bool and taken["c"] == rows
    assert coreset.kernel.bandwidth.shape == (6,)
    with pytest.raises(ValueError, match="from 100 draws, not 200"):
        coreset.take(np.zeros(200))


# Each call, by a pattern that its error message must match.
VALUE_ERRORS = {
    r"samples\['b'\].*row 42": lambda: kt.thin(
        KEY, {"a": X[:, 0], "b": make_invalid_sample(np.nan)}, 5
    ),
    "row 42 contains NaN or inf": lambda: kt.thin(KEY, make_invalid_sample(np.inf), 5),
    "empty": lambda: kt.thin(KEY, X[:0], 1),
    "is empty": lambda: kt.thin(KEY, {}, 1),
    "size must be at least 1": lambda: kt.thin(KEY, X, 0),
    "only 100 samples": lambda: kt.thin(KEY, X, 101),
    "same length.*has 99": lambda: kt.thin(KEY, {"a": X, "b": X[1:]}, 5),
    "scalar": lambda: kt.thin(KEY, {"a": X, "b": 1.0}, 1),
    "stack them": lambda: kt.thin(KEY, list(X), 2),
    "one number": lambda: kt.mmd(X, X, lambda x, y: x * y),
    "masked": lambda: kt.thin(KEY, np.ma.masked_greater(X, 1), 1),
    "bandwidth must be positive": lambda: kt.Gaussian([1.0, 0.0]),
    "positive and finite": lambda: kt.Gaussian(np.nan),
    "each of the 3 coordinates": lambda: kt.thin(KEY, X, 5, kernel=kt.Gaussian([1.0, 2.0])),
    "effort": lambda: kt.Auto("quick"),
    "delta": lambda: kt.KernelThinning(delta=0),
    "distinct": lambda: kt.Compress(halve=kt.KernelThinning(unique=False)),
    "cannot resolve": lambda: kt.thin(KEY, X + 1e9, 5, kernel=jnp.dot),
    "varies by": lambda: kt.thin(KEY, X * 1e-60, 5),
    "beyond the range of int32": lambda: kt.thin(KEY, np.arange(9) + 2**40, 5, kernel=jnp.dot),
    "same leaves": lambda: kt.mmd(X, X[:, :2], kt.Gaussian()),
    "positive sum": lambda: kt.mmd(X, X, kt.Gaussian(), x_weights=X[:, 0] - 1),
    "not be negative": lambda: kt.thin(KEY, X, 5, weights=X[:, 0]),
    "weights must be finite": lambda: kt.thin(KEY, X, 5, weights=make_invalid_sample(np.nan)[:, 1]),
    "not all be zero": lambda: kt.thin(KEY, X, 5, weights=np.zeros(100)),
    "weights has 99 rows": lambda: kt.thin(KEY, X, 5, weights=np.ones(99)),
    "sign is wrong": lambda: kt.thin(KEY, X, 5, scores=X),
    "structure of the samples": lambda: kt.thin(KEY, X, 5, scores=-X[:, :2]),
    "needs scores=": lambda: kt.thin(KEY, X, 5, method=kt.SteinThinning()),
    "4 x 75, which look like chains": lambda: kt.ksd(X.reshape(4, 75, 1), -X.reshape(4, 75, 1)),
    "look like chains": lambda: kt.two_sample_test(KEY, *[X.reshape(4, 75, 1)] * 2),
    "has a cusp": lambda: kt.ksd(X, -X, kt.Laplace()),
    "all the same": lambda: kt.fit_kernel(None, X, np.ones(100)),
    "needs 9999 permutations": lambda: kt.two_sample_test(KEY, X, X, level=1e-4),
    "each sample must be at least 2": lambda: kt.two_sample_test(KEY, X, X[:1]),
    "mmd on 200,000,000 draws.*limit": lambda: kt.mmd(LONG, LONG, kt.Gaussian()),
    "ksd on 100,000,000 draws.*limit": lambda: kt.ksd(LONG, LONG),
    "KernelThinning on.*limit": lambda: kt.thin(KEY, LONG, 9, method=kt.KernelThinning()),
    "Herding on.*limit": lambda: kt.thin(KEY, LONG, 9, method=kt.Herding()),
    "Compressing.*limit": lambda: kt.thin(KEY, LONG, 10**7, method=kt.CompressPP()),
    "Kernel thinning on.*limit": lambda: kt.kernel_halve(KEY, LONG, kt.Gaussian()),
    "limit of 16,384": lambda: kt.thin(KEY, LONG, 10**5, method=kt.RPCholesky()),
    "Fit to a coreset": lambda: kt.fit_kernel(None, LONG, LONG),
    "GB of memory. Use a Stream": lambda: kt.thin(KEY, WIDE, 9, method=kt.Compress()),
    "GB of memory. Lower size": lambda: kt.Stream(X, 10**9, KERNEL),
    "all be zero": lambda: kt.mmd(X, X, kt.Gaussian(), y_weights=np.zeros(100)),
    "from 0 to 99": lambda: kt.kt_swap(X, kt.Gaussian(), [0, 100]),
}
TYPE_ERRORS = {
    "size must be an integer": lambda: kt.thin(KEY, X, 2.5),
    "numeric": lambda: kt.thin(KEY, np.array([1, 2], "datetime64[D]"), 1),
    "real": lambda: kt.thin(KEY, X * 1j, 1),
    "overrides __call__": lambda: type("Odd", (kt.Gaussian,), {"__call__": lambda *_: 0})(),
    "Kernel instance": lambda: kt.thin(KEY, X, 5, kernel=kt.Gaussian),
    "Method instance": lambda: kt.thin(KEY, X, 5, method="best"),
    "PRNG key": lambda: kt.thin(X, 5),
    "come after the key": lambda: kt.thin(X, KEY, 5),
    "jax.random.key": lambda: kt.thin(0, X, 5),
    "one PRNG key": lambda: kt.thin(KEYS, X, 5),
    "Coreset from thin": lambda: kt.reweight(X, X[:5]),
    "with a bandwidth": lambda: kt.fit_kernel(jnp.dot, X, X[:, 0]),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
@pytest.mark.usefixtures("on_cpu")
def test_errors_name_their_cause_before_anything_compiles(message, no_compilation):
    error_type = TypeError if message in TYPE_ERRORS else ValueError
    with no_compilation(), pytest.raises(error_type, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


def test_invalid_traced_values_raise_or_give_nan_weights():
    def compute_weights(x, bandwidth, throw):
        kernel = kt.Gaussian(bandwidth)
        return kt.thin(KEY, x, 5, kernel=kernel, method=STANDARD, throw=throw).weights

    compute_compiled = jax.jit(compute_weights, static_argnums=2)
    for x, bandwidth, message in [
        (make_invalid_sample(np.nan), 1.0, "NaN or inf"),
        (X, -1.0, "positive"),
    ]:
        assert np.isnan(compute_compiled(x, bandwidth, False)).all()
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            compute_compiled(x, bandwidth, True).block_until_ready()
    np.testing.assert_allclose(compute_compiled(X, 1.0, False), 0.2)


@pytest.mark.slow
def test_subclass_of_the_default_method_may_weigh_its_points():
    class Rising(kt.Auto):
        def weigh(self, measure, indices):
            return jnp.arange(1, 5) / 10

    coreset = kt.thin(KEY, X, 4, kernel=KERNEL, method=Rising("fast"))
    np.testing.assert_allclose(coreset.weights, [0.1, 0.2, 0.3, 0.4])


@pytest.mark.slow
def test_mixin_may_weigh_the_points_of_the_default_method():
    class RisingWeights:
        def weigh(self, measure, indices):
            return jnp.arange(1, 5) / 10

    class Rising(RisingWeights, kt.Auto):
        pass

    coreset = kt.thin(KEY, X, 4, kernel=KERNEL, method=Rising("fast"))
    np.testing.assert_allclose(coreset.weights, [0.1, 0.2, 0.3, 0.4])


def test_subclass_of_the_default_method_sees_no_padding():
    class Last(kt.Auto):
        def __call__(self, key, measure, size):
            return jnp.arange(len(measure) - size, len(measure))

    coreset = kt.thin(KEY, np.arange(300.0), 2, method=Last())
    np.testing.assert_array_equal(coreset.indices, [298, 299])


def test_method_that_returns_the_wrong_count_is_named():
    class Short(kt.Method):
        def __call__(self, key, measure, size):
            return jnp.arange(size - 1)

    with pytest.raises(ValueError, match=r"method=Short.* must return size=5"):
        kt.thin(KEY, X, 5, method=Short())


class OutOfRange(kt.Method):
    def __call__(self, key, measure, size):
        return jnp.arange(size) + len(measure) - 1


def test_thin_rejects_method_that_returns_out_of_range_indices():
    with pytest.raises(ValueError, match=r"method=OutOfRange.* from 0 to 99, got 100"):
        kt.thin(KEY, X, 5, method=OutOfRange())
