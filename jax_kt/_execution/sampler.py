"""Run an MCMC sampler and thin its draws as they come, without storing the chain."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._backend.arrays import ceil_div
from .._backend.compilation import jit_with_cache
from .._backend.sharding import get_row_sharding, run_on_shards
from .._coreset import Coreset
from .._kernels.base import KernelLike
from .._validation import check_integer, check_key, is_traced
from .stream import Stream, absorb_batch
from .stream_state import WITH_SCORES, WITHOUT_SCORES, count_rows_until_merge, set_scored

# Steps are counted, and their keys derived, in 32 bits.
_MAX_STEP_COUNT = 2**31 - 1


class _Run(NamedTuple):
    """All that the chains share."""

    step_key: PRNGKeyArray
    stream_key: PRNGKeyArray
    step: Callable[..., Any]
    step_count: int
    has_chain_axis: bool
    use_scores: bool
    stream: Stream


class _Block(NamedTuple):
    """The draws of successive steps, with axes (step, chain, ...)."""

    positions: PyTree
    scores: PyTree | None


class _RunState(NamedTuple):
    sampler_state: PyTree
    block: _Block
    stream: Stream


def thin_sampler(
    key: PRNGKeyArray,
    sampler: Any,
    initial_state: PyTree,
    step_count: int,
    size: int,
    *,
    scores: bool = False,
    kernel: KernelLike | None = None,
    variables: Sequence[str] | None = None,
    chain_count: int | None = None,
) -> tuple[PyTree, Coreset]:
    """Run a BlackJAX sampler, and return `size` of its positions and their `Coreset`.

    The chain is not stored, so memory does not grow with `step_count`. Index i of the coreset is
    step i // chain_count of chain i % chain_count. The function is pure, and runs under `jit`.

    Args:
        key: A JAX PRNG key, for the sampler and the thinning.
        sampler: A BlackJAX algorithm, or its `step(key, state) -> (state, info)`.
        initial_state: The state after any adaptation. For several chains, each leaf has a
            leading axis, as from `jax.vmap(sampler.init)`. That axis may be sharded.
        step_count: How many steps each chain takes.
        size: How many positions to keep, over all chains.
        scores: Whether to remove burn-in and bias with the state's `logdensity_grad`.
        kernel: As for `thin`.
        variables: As for `thin`.
        chain_count: The length of the axis of chains. By default it is that of the state's
            `logdensity`, and a state without that field is one chain.
    """
    check_key(key)
    step = getattr(sampler, "step", sampler)
    _check_sampler(step, initial_state, scores)
    chain_count = _get_chain_count(initial_state, chain_count)
    step_count = check_integer(step_count, "step_count", 1)
    size = check_integer(size, "size", 1)
    if step_count > _MAX_STEP_COUNT:
        raise ValueError(f"step_count={step_count:,} is over the limit of {_MAX_STEP_COUNT:,}.")
    if size > step_count * (chain_count or 1):
        raise ValueError(
            f"size={size} exceeds the {step_count * (chain_count or 1)} draws of "
            f"step_count={step_count}."
        )

    step_key, stream_key, selection_key = jax.random.split(key, 3)
    pilot = initial_state.position
    pilot = pilot if chain_count else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], pilot)
    run = _Run(
        step_key=step_key,
        stream_key=stream_key,
        step=step,
        step_count=step_count,
        has_chain_axis=chain_count is not None,
        use_scores=bool(scores),
        stream=Stream(pilot, size, kernel, variables=variables, sample_ndim=1),
    )
    sharding = get_row_sharding(jax.tree.leaves(initial_state)) if chain_count else None
    if sharding:
        stream = run_on_shards(_run_chains, sharding, initial_state, run)
    else:
        stream = _run_chains_compiled((), initial_state, run)
    if is_traced(stream):
        state = set_scored(stream.state, np.int32(WITH_SCORES if scores else WITHOUT_SCORES))
        stream = eqx.tree_at(lambda each: each.state, stream, state)
    return stream.finish(selection_key)


def _check_sampler(step: Any, state: PyTree, use_scores: bool) -> None:
    if not callable(step):
        raise TypeError(f"sampler must be a BlackJAX algorithm or a step function, got {step!r}.")
    if not hasattr(state, "position"):
        raise TypeError(
            f"initial_state is a {type(state).__name__}, which has no field position. "
            "Pass sampler.init(position)."
        )
    if use_scores and not hasattr(state, "logdensity_grad"):
        raise ValueError(
            f"scores=True needs the field logdensity_grad, which {type(state).__name__} lacks. "
            "Use a gradient-based sampler, such as NUTS or MALA."
        )


def _get_chain_count(state: PyTree, chain_count: int | None) -> int | None:
    """None if the state has no axis of chains."""
    if chain_count is None:
        shape = jnp.shape(getattr(state, "logdensity", 0))
        if not shape:
            return None
        chain_count = shape[0]
    chain_count = check_integer(chain_count, "chain_count", 1)
    leading_shapes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(state)}
    if leading_shapes != {(chain_count,)}:
        raise ValueError(
            f"Each leaf of initial_state needs a leading axis of chain_count={chain_count}, but "
            f"their shapes begin with {sorted(leading_shapes)}."
        )
    return chain_count


def _run_chains(axes: tuple[str, ...], state: PyTree, run: _Run) -> Stream:
    """Run this device's chains. Over mesh `axes`, each device's stream sees all the draws."""
    local_count = len(jax.tree.leaves(state)[0]) if run.has_chain_axis else 1
    chain_count = local_count * (lax.axis_size(axes) if axes else 1)
    chain_indices = jnp.arange(local_count) + (local_count * lax.axis_index(axes) if axes else 0)
    buffer_length = len(run.stream.state.newest.weights)
    block_length = min(max(buffer_length // chain_count, 1), run.step_count)
    may_merge = run.step_count * chain_count >= count_rows_until_merge(buffer_length)

    def step_chains(step_index: Array, state: PyTree) -> PyTree:
        key = jax.random.fold_in(run.step_key, step_index)
        if not run.has_chain_axis:
            return run.step(key, state)[0]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, chain_indices)
        return jax.vmap(run.step)(keys, state)[0]

    def get_draws(state: PyTree) -> _Block:
        draws = _Block(state.position, state.logdensity_grad if run.use_scores else None)
        return draws if run.has_chain_axis else jax.tree.map(lambda x: jnp.asarray(x)[None], draws)

    def run_block(block_index: Array, run_state: _RunState) -> _RunState:
        first_step = block_index * block_length
        step_count = jnp.minimum(block_length, run.step_count - first_step)

        def record_step(offset: Array, carry: tuple[PyTree, _Block]) -> tuple[PyTree, _Block]:
            state, block = carry
            state = step_chains(first_step + offset, state)
            return state, jax.tree.map(
                lambda old, new: old.at[offset].set(new), block, get_draws(state)
            )

        # The last block may be short. Its other rows are those of the block before, and are unused.
        carry = run_state.sampler_state, run_state.block
        state, block = lax.fori_loop(0, step_count, record_step, carry)
        rows = lax.all_gather(block, axes, axis=1, tiled=True) if axes else block
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rows)
        stream = absorb_batch(
            run_state.stream,
            run.stream_key,
            rows.positions,
            scores=rows.scores,
            row_count=step_count * chain_count,
            may_merge=may_merge,
        )
        return _RunState(state, block, stream)

    block = jax.tree.map(
        lambda leaf: jnp.repeat(leaf[None], block_length, axis=0), get_draws(state)
    )
    block_count = ceil_div(run.step_count, block_length)
    return lax.fori_loop(0, block_count, run_block, _RunState(state, block, run.stream)).stream


_run_chains_compiled = jit_with_cache(_run_chains)
