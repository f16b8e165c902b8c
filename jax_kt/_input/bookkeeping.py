"""Recognise what samplers and file formats store along with the parameters."""

import collections
import re
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import GetAttrKey, keystr
from jaxtyping import Float

from .._validation import is_traced
from .schema import Column, VariableSpec, normalise_name
from .table import Table
from .weight_names import INDEX_WEIGHTS, RESERVED_WEIGHT_NAMES

Path = tuple[Any, ...]


class _Convention(NamedTuple):
    """Entries that match `pattern` are bookkeeping if all of `markers` are their siblings."""

    markers: set[str]
    pattern: str
    attributes_only: bool = False
    """Whether it applies only to the fields of a named tuple or a dataclass."""


_STAN_NAMES = (
    "lp|accept_stat|stepsize|treedepth|n_leapfrog|(n_)?divergent|energy|int_time|log_p|log_q|log_g"
    "|lp_approx|path|chain|iter|draw"
)
_CONVENTIONS = [
    # Stan. Not every name that ends in two underscores: PyMC gives those to transformed parameters.
    _Convention(set(), f"({_STAN_NAMES})__"),
    # Tools that clean column names remove those underscores.
    _Convention({"lp", "accept_stat"}, _STAN_NAMES),
    # R's posterior, and ArviZ's tables.
    _Convention(set(), r"\.chain|\.iteration|\.draw"),
    _Convention(set(), "|".join(map(re.escape, RESERVED_WEIGHT_NAMES))),
    _Convention({"chain", "draw"}, "chain|draw"),
    # Nested sampling, and anesthetic.
    _Convention({"logl_birth"}, "logl|logl_birth|nlive|insertion"),
    _Convention({INDEX_WEIGHTS}, "logl|logp|chi2|chain|nlive"),
    # Cobaya.
    _Convention(set(), "minuslogpost|minuslogprior(__.+)?|chi2__.+"),
    _Convention({"minuslogpost"}, "chi2"),
    _Convention({"minuslogprior"}, "chi2"),
    # The states of BlackJAX and NumPyro.
    _Convention(
        {"position", "logdensity"},
        "logdensity(_grad)?|loglikelihood(_birth)?|momentum|slice|random_generator_arg|theta_star"
        "|u_x|u_grad_x",
    ),
    _Convention({"position", "momentum", "xi"}, "momentum|xi", attributes_only=True),
    _Convention({"position", "energy_pdf"}, "energy_pdf|energy_idx"),
    _Convention({"particles", "weights"}, "update_parameters|tempering_param|lmbda|data_mask"),
    _Convention({"particles", "opt_state"}, "kernel_parameters|opt_state"),
    _Convention({"sampler_state", "parameter_override"}, "parameter_override"),
    _Convention({"z", "z_grad", "potential_energy"}, "(?!z$).*", attributes_only=True),
    # BlackJAX's infos, which a scan returns along with the states.
    _Convention({"acceptance_rate", "is_accepted"}, ".*", attributes_only=True),
    _Convention({"acceptance_rate", "is_divergent"}, ".*", attributes_only=True),
    _Convention({"kinetic_change", "energy_change"}, ".*", attributes_only=True),
    _Convention({"num_expansions", "num_shrink"}, ".*", attributes_only=True),
    _Convention({"theta", "subiter"}, ".*", attributes_only=True),
    _Convention({"ancestors", "update_info"}, ".*", attributes_only=True),
]
_ARVIZ_STATISTICS = re.compile("sample_stats.*|log_likelihood|log_prior|warmup_.*")
_ARVIZ_OTHER_DRAWS = re.compile("prior.*|posterior_predictive|predictions|unconstrained_posterior")
# The names that pandas, Polars and R give to a saved index, or to a column with no header.
_UNNAMED = re.compile(
    r"unnamed: [\d.]+(_level_\d+)?|\.\.\.\d+|_duplicated_\d+|__index_level_\d+__|"
)
_ROW_NUMBER = re.compile(r"index|level_0")
_MIN_CHAIN_LENGTH = 20
_MIN_WARM_UP_ROWS = 10
_MIN_ADAPTED_ROWS = 20
# Jitter draws step sizes uniformly from a band, so at least a fifth of one chain's lie within this
# ratio of the largest. Fewer rows than both of the bounds below are therefore a spike of warm-up.
_SPIKE_RATIO = 0.8
_MAX_SPIKE_ROWS = 12
_MAX_SPIKE_FRACTION = 0.02


def find_bookkeeping_variables(columns: list[Column]) -> set[VariableSpec]:
    variables = [column.variable for column in columns]
    paths = find_bookkeeping_paths([variable.path for variable in variables])
    has_posterior = any(get_top_level(variable) == "posterior" for variable in variables)

    def is_bookkeeping(column: Column) -> bool:
        group = get_top_level(column.variable) or ""
        if _ARVIZ_STATISTICS.fullmatch(group):
            return True
        if has_posterior and _ARVIZ_OTHER_DRAWS.fullmatch(group):
            return True
        return column.variable.path in paths or _is_saved_index(column)

    return {column.variable for column in columns if is_bookkeeping(column)}


def find_bookkeeping_paths(paths: list[Path]) -> set[Path]:
    """The paths that pass through an entry of one of the conventions."""
    siblings = collections.defaultdict(dict)
    for path in paths:
        for depth, key in enumerate(path):
            name = normalise_name(keystr((key,), simple=True))
            siblings[path[:depth]][key] = name.replace(" ", "_")
    prefixes = set()
    for parent, names in siblings.items():
        has_attributes = all(isinstance(key, GetAttrKey) for key in names)
        name_set = set(names.values())
        for markers, pattern, attributes_only in _CONVENTIONS:
            if markers <= name_set and (has_attributes or not attributes_only):
                keys = [key for key, name in names.items() if re.fullmatch(pattern, name)]
                prefixes.update((*parent, key) for key in keys)
    return {
        path for path in paths if any(path[: depth + 1] in prefixes for depth in range(len(path)))
    }


def get_top_level(variable: VariableSpec) -> str | None:
    """The first part of a tuple column name, also once a CSV file has turned it into text."""
    if len(variable.name_parts) > 1:
        return variable.name_parts[0]
    match = re.match(r"\s*\('([^']*)',", variable.name)
    return match[1] if match else None


def reject_warm_up_rows(columns: list[Column], label: str) -> None:
    for variable, values in columns:
        if normalise_name(variable.name) != "stepsize__" or is_traced(values):
            continue
        step_sizes = np.asarray(values).ravel()
        if step_sizes.dtype.kind != "f":
            continue
        if evidence := _describe_adaptation(step_sizes[np.isfinite(step_sizes)]):
            raise ValueError(
                f"{label} holds Stan's warm-up: {variable.key!r} {evidence}. Remove the first "
                "num_warmup rows of each chain, or read the files with arviz.from_cmdstan. To thin "
                f"those rows too, remove the column {variable.key!r}."
            )


def _describe_adaptation(step_sizes: Float[np.ndarray, " n"]) -> str | None:
    """The evidence that some of Stan's `step_sizes` are from warm-up, or None if there is none.

    After warm-up, each chain's step size is fixed or, with `stepsize_jitter`, uniform in a band.
    During warm-up it changes at every iteration, and overshoots whenever adaptation restarts.
    """
    _, counts = np.unique(step_sizes, return_counts=True)
    if (counts == 1).sum() < _MIN_WARM_UP_ROWS:
        return None
    if counts.max() >= _MIN_ADAPTED_ROWS:
        return f"is still adapting in about {counts[counts < _MIN_ADAPTED_ROWS].sum():,} rows"
    largest = step_sizes.max()
    spike_row_count = (step_sizes > _SPIKE_RATIO * largest).sum()
    if spike_row_count < min(_MAX_SPIKE_ROWS, _MAX_SPIKE_FRACTION * len(step_sizes)):
        return (
            f"has a median of {np.median(step_sizes):.3g} but spikes to {largest:.3g}, which "
            "stepsize_jitter cannot explain"
        )
    return None


def reject_unnamed_stan_columns(table: Table) -> None:
    """Recognise the diagnostics of Stan's NUTS in an array, such as CmdStanPy's `draws()`."""
    if table.names.variable_keys != [""] or not table.on_host or table.dimension <= 7:
        return
    rows = np.asarray(table.leaves[0][:64], float)
    _, accept_stat, step_size, depth, leapfrog_count, divergent, _ = rows[:, :7].T
    is_nuts_row = (
        (accept_stat >= 0)
        & (accept_stat <= 1)
        & (step_size > 0)
        & np.isin(depth, np.arange(32))
        & np.isin(divergent, [0, 1])
        & (np.round(leapfrog_count) == leapfrog_count)
        & (leapfrog_count >= 1)
        & (leapfrog_count < 2 ** (depth.clip(0, 32) + 1))
    )
    if len(rows) >= _MIN_CHAIN_LENGTH and is_nuts_row.all() and (accept_stat % 1 > 0).any():
        raise ValueError(
            f"The first 7 columns of {table.label} are Stan's diagnostics, lp__ to energy__. Pass "
            f"{table.label}[..., 7:], or CmdStanPy's fit.draws_xr() in place of fit.draws()."
        )


def _is_saved_index(column: Column) -> bool:
    """True for row numbers or row labels that became a column, and for an empty unnamed one."""
    variable, values = column
    if not variable.in_frame:
        return False
    name = normalise_name(variable.name_parts[0])
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
    if _UNNAMED.fullmatch(name):
        return not is_numeric or not (values % 1 > 0).any()
    if not (_ROW_NUMBER.fullmatch(name) and is_numeric and values.dtype.kind != "f"):
        return False
    # A model index may have these names too, but it takes few values, and in no order.
    distinct_count = len(np.unique(values))
    steps = np.diff(values.astype(int))
    counts_chain_rows = distinct_count >= _MIN_CHAIN_LENGTH and np.mean(steps == 1) > 0.5
    is_resampled = distinct_count > len(values) / 2 and np.all(steps >= 0)
    return bool(distinct_count == len(values) or counts_chain_rows or is_resampled)
