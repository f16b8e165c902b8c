"""Keep a coreset's indices distinct when its sample had no weights before debiasing."""

from jaxtyping import Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.config import BackendConfig
from .._statistics.resampling import cap_weights
from .._validation import DeferredChecks, is_traced, require
from .draws import run_generic

# A draw with less than this fraction of the largest weight has been rejected by the scores.
_MIN_RELATIVE_WEIGHT = 1e-8


def cap_to_distinct(weights: Float[AnyArray, " n"], size: int) -> Float[AnyArray, " n"]:
    """The weights, capped so that none of `size` points needs to repeat a draw."""
    return run_generic(_cap_weights, weights, size)


def require_distinct_draws(weights: Float[AnyArray, " n"], size: int) -> DeferredChecks:
    """Reject a `size` that could only be reached with rejected draws, unless it is all of them."""
    retained_count = _count_retained(weights)
    count_text = "fewer" if is_traced(retained_count) else f"only {retained_count}"
    return require(
        (retained_count >= size) | ((weights > 0).sum() <= size),
        f"size={size} needs as many distinct draws, but the weights from scores= collapsed onto "
        f"{count_text}; the other draws are burn-in or far from the density. Lower size, or run "
        "the chain for longer.",
    )


def _count_retained(weights: Float[AnyArray, " n"]) -> AnyArray:
    return (weights > _MIN_RELATIVE_WEIGHT * weights.max()).sum()


def _cap_weights(
    backend: BackendConfig, weights: Float[AnyArray, " n"], size: int
) -> Float[AnyArray, " n"]:
    # Halving adds light points to heavy ones, which must still fit in one coreset point.
    count = get_array_namespace(weights).clip(_count_retained(weights), size, size + size // 8)
    return cap_weights(weights, count)
