"""`fit_kernel`: bandwidths that maximise a Gaussian process's likelihood of an integrand."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ._backend.config import BackendConfig
from ._backend.dispatch import run_compiled
from ._backend.factorisation import compute_cholesky
from ._backend.floats import get_safe_denominator
from ._backend.metadata import set_kernel_schema
from ._input.pipeline import open_sample, read_sample, use_data_device
from ._input.sample import PreparedSample
from ._input.tabulation import read_aligned_values
from ._input.weights import SIGNED_WEIGHTS
from ._kernels.bandwidth import HasBandwidth
from ._kernels.base import Kernel, KernelLike, convert_to_kernel, find_instances
from ._kernels.default.kernel import DefaultKernel
from ._kernels.stein import Stein
from ._linalg.gram_operator import GramOperator
from ._resource_limits import check_dense_size
from ._statistics.gaussian_process import LOG_BANDWIDTH_PRIOR_SD, compute_negative_log_likelihood
from ._validation import check_integer, format_value, raise_at_run_time, require

if TYPE_CHECKING:
    from optax import GradientTransformation

# The initial noise variance, in units of k(x, x).
_INITIAL_NOISE = 0.03
# The least noise variance, in units of the machine epsilon times the number of points.
_NOISE_FLOOR = 4


def fit_kernel(
    kernel: KernelLike | None,
    x: PyTree,
    values: PyTree,
    *,
    optimiser: "GradientTransformation | None" = None,
    steps: int = 200,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Kernel:
    """Fit one bandwidth for each coordinate to some values of an integrand.

    The bandwidths maximise the marginal likelihood of a Gaussian process with unknown mean,
    amplitude and noise. Coordinates that the integrand ignores get long bandwidths, so a coreset
    for the fitted kernel concentrates on the others. Each step takes time cubic in the number of
    points, which must be from 3 to 16,384.

    Args:
        kernel: A kernel with a bandwidth, a sum or product of those, or `None` for a Gaussian. The
            fit starts from its bandwidths if their likelihood is above that of the default ones.
        x: Some dozens or hundreds of draws, such as a first coreset, in any container that `thin`
            accepts.
        values: The integrand at each draw of `x`. It may have several outputs.
        optimiser: An optax optimiser for the logarithms of the bandwidths; by default Adam with a
            learning rate of 0.1.
        steps: The number of optimiser steps. The iterate with the lowest loss is returned.
        variables: The names of the variables to use, as for `thin`; by default those that `kernel`
            was scaled to.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        A kernel of the same form as `kernel`, with the fitted bandwidths.
    """
    steps = check_integer(steps, "steps", 1)
    if kernel is not None and (
        isinstance(kernel, Stein) or not _get_bandwidths(convert_to_kernel(kernel))
    ):
        raise TypeError(
            "kernel must be a kernel with a bandwidth, such as Gaussian(1.0), and not a Stein "
            f"kernel, got {format_value(kernel)}."
        )
    source = open_sample(x, "x", variables=variables, sample_ndim=sample_ndim, kernel=kernel)
    draw_count = check_integer(source.table.draws, "The number of points in x", 3)
    with use_data_device(source.table):
        task = f"fit_kernel on the {draw_count:,} draws of x"
        check_dense_size(draw_count, task, "Fit to a coreset of the points.")
    sample = read_sample(source, SIGNED_WEIGHTS)
    outputs = read_aligned_values(values, sample.table, "values")
    targets = PreparedSample(outputs).compute_points()
    deferred_checks = sample.deferred_checks + outputs.require_finite()
    deferred_checks += require(
        targets.any(), "values are all the same, so they do not determine any bandwidth."
    )
    # The default kernel's other terms have no bandwidths to fit.
    initial_kernel = jax.tree.map(
        lambda part: part.gaussian if isinstance(part, DefaultKernel) else part,
        sample.kernel,
        is_leaf=lambda part: isinstance(part, DefaultKernel),
    )
    bandwidths = run_compiled(
        _fit_bandwidths,
        kernel=initial_kernel,
        default_bandwidth=sample.gaussian.bandwidth,
        points=sample.compute_points(),
        values=targets,
        optimiser=optimiser or _get_default_optimiser(),
        step_count=steps,
    )
    bandwidths = raise_at_run_time(bandwidths, deferred_checks)
    fitted_kernel = eqx.tree_at(_get_bandwidths, initial_kernel, bandwidths)
    return set_kernel_schema(fitted_kernel, sample.table.names)


class _Parameters(NamedTuple):
    """`log_bandwidths` are relative to the prior's centre."""

    log_bandwidths: Float[Array, "kernels d"]
    log_noise: Float[Array, ""]


class _Iterate(NamedTuple):
    loss: Float[Array, "*steps"]
    log_bandwidths: Float[Array, "*steps kernels d"]


class _State(NamedTuple):
    parameters: _Parameters
    optimiser_state: Any


@cache
def _get_default_optimiser() -> "GradientTransformation":
    import optax

    return optax.adam(0.1)


def _get_bandwidths(kernel: Kernel) -> list[Float[Array, "*d"]]:
    return [part.bandwidth for part in find_instances(kernel, HasBandwidth)]


def _fit_bandwidths(
    backend: BackendConfig,
    *,
    kernel: Kernel,
    default_bandwidth: Float[Array, " d"],
    points: Array,
    values: Float[Array, "n outputs"],
    optimiser: "GradientTransformation",
    step_count: int,
) -> list[Float[Array, " d"]]:
    import optax

    input_bandwidths = jnp.broadcast_arrays(default_bandwidth, *_get_bandwidths(kernel))[1:]
    input_logs = jnp.log(jnp.stack(input_bandwidths))
    # Far from the data's own scale the likelihood is flat, so the prior is centred there.
    centre = input_logs - input_logs.mean(axis=0, keepdims=True)
    centre += jnp.log(default_bandwidth).astype(input_logs.dtype)[None]
    values = values / get_safe_denominator(jnp.abs(values).max(axis=0))[None]

    def compute_loss(parameters: _Parameters) -> Array:
        log_bandwidths, log_noise = parameters
        candidate = eqx.tree_at(_get_bandwidths, kernel, list(jnp.exp(centre + log_bandwidths)))
        operator = GramOperator(candidate, points, backend)
        gram = operator.compute_matrix() / operator.compute_diagonal().mean()
        floor = _NOISE_FLOOR * len(gram) * jnp.finfo(gram.dtype).eps
        noise = jnp.exp(log_noise).astype(gram.dtype) + floor
        factor = compute_cholesky(gram + noise * jnp.eye(len(gram), dtype=gram.dtype))
        loss = compute_negative_log_likelihood(factor, values.astype(gram.dtype)).sum()
        # A factor common to all bandwidths has a flat prior.
        deviations = log_bandwidths - log_bandwidths.mean(axis=1, keepdims=True)
        return (loss + jnp.sum(deviations**2) / (2 * LOG_BANDWIDTH_PRIOR_SD**2)) / len(points)

    solver = optax.with_extra_args_support(optimiser)

    def run_step(state: _State, _: None) -> tuple[_State, _Iterate]:
        backend.report_progress("fitting", step_count + 1)
        parameters = state.parameters
        loss, gradient = jax.value_and_grad(compute_loss)(parameters)
        updates, optimiser_state = solver.update(
            gradient,
            state.optimiser_state,
            parameters,
            value=loss,
            grad=gradient,
            value_fn=compute_loss,
        )
        next_state = _State(cast(Any, optax.apply_updates(parameters, updates)), optimiser_state)
        return next_state, _Iterate(loss, parameters.log_bandwidths)

    log_noise = jnp.log(jnp.array(_INITIAL_NOISE, input_logs.dtype))
    default_start = _Parameters(jnp.zeros_like(input_logs), log_noise)
    input_start = _Parameters(input_logs - centre, log_noise)
    starts = jax.tree.map(lambda *leaves: jnp.stack(leaves), default_start, input_start)
    default_loss, input_loss = lax.map(compute_loss, starts)
    # Bandwidths so short that all is noise can fit better at first, but have no gradient.
    has_gradient = input_start.log_bandwidths.min() > -LOG_BANDWIDTH_PRIOR_SD
    is_input_better = (input_loss < default_loss) & has_gradient
    initial = _Parameters(jnp.where(is_input_better, input_start.log_bandwidths, 0), log_noise)
    _, iterates = lax.scan(run_step, _State(initial, solver.init(initial)), length=step_count + 1)
    # A step whose factorisation failed has a loss of NaN.
    best_step = jnp.argmin(jnp.where(jnp.isfinite(iterates.loss), iterates.loss, jnp.inf))
    return list(jnp.exp(centre + iterates.log_bandwidths[best_step]))
