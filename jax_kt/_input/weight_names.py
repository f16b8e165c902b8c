"""Recognise the names under which samplers and people store weights."""

import re

from .schema import normalise_name

INDEX_WEIGHTS = ".weights"
"""The name under which a frame lists the weights in its index, where anesthetic keeps them."""
CORESET_WEIGHTS = "coreset_weight"
"""The coordinate in which `take` stores a coreset's unequal weights in an xarray object."""
RESERVED_WEIGHT_NAMES = (".log_weight", INDEX_WEIGHTS, CORESET_WEIGHTS)
"""Names that always hold weights. R's posterior package reserves the first."""

_WEIGHT = "(?:w|wts?|wgts?|wghts?|weights?|weighting|multiplicity)"
# A fixed list, because `sigma_w`, `b_wt` and `birth_weight` are ordinary positive parameters.
_QUALIFIER = (
    "(?:importance|imp|is|psis|ip|ipw|sample|sampling|particle|draw|row|event|case|obs|survey"
    "|design|freq|frequency|posterior|post|prior|likelihood|abc|smc|mc|mcmc|nested|ns|raw|old|new"
    "|final|rel|relative|re|smoothed|(?:un|self)?norm(?:ed|ali[sz]ed)?)"
)
_LOG = "(?:(?:neg|negative|minus)?(?:log|ln)(?:2|10)?)"
_MODIFIERS = f"(?:{_QUALIFIER}|{_LOG})*"
_WEIGHT_NAME = re.compile(f"{_MODIFIERS}{_WEIGHT}{_MODIFIERS}|lw")
_LOG_WORD = re.compile(f"{_QUALIFIER}*{_LOG}(?:{_QUALIFIER}*{_WEIGHT}|l|p|lik.*|prob.*|post.*)?|lw")
_OTHER_LOG_SCALE = re.compile("(?:neg|negative|minus)(?:log|ln)|(?:log|ln)(?:2|10)")


def is_reserved_weight_name(name: str) -> bool:
    return normalise_name(name) in RESERVED_WEIGHT_NAMES


def is_weight_name(name: str) -> bool:
    """True if the complete name means weights or their logarithms, as `w` and `log_wt` do."""
    return bool(_WEIGHT_NAME.fullmatch("".join(_split_words(name))))


def has_weight_word(name: str) -> bool:
    """True also for names that may mean something else, such as `birth_weight`."""
    word_pattern = f"{_MODIFIERS}{_WEIGHT}|.*weights?"
    words = _split_words(name)
    return is_weight_name(name) or any(re.fullmatch(word_pattern, word) for word in words)


def has_log_word(name: str) -> bool:
    """True for `ln_weight`, `oldLogWeight` and `logL`, but not for `catalog_weight`."""
    words = _split_words(name)
    joined = "".join(words)
    if is_weight_name(name) and re.search(_LOG, joined):
        return True
    return any(_LOG_WORD.fullmatch(word) for word in words)


def is_log_weight_name(name: str) -> bool:
    """True if the name means the natural logarithm of weights."""
    is_natural = not _OTHER_LOG_SCALE.search("".join(_split_words(name)))
    return is_natural and has_log_word(name) and has_weight_word(name)


def _split_words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+", name)
    return [word.lower() for word in words]
