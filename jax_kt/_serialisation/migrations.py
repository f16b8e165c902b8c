"""Upgrades of records from each file format to the next.

A step takes the fields of one record, by stored name, and returns those of the next format.
Nested records have already been upgraded and built. To add a field, with its value for old files:

    1: {"Coreset": lambda fields: fields | {"new_field": None}},

Once a format has been released, a change to `schema.py` needs the next `FILE_FORMAT`.
"""

from collections.abc import Callable
from typing import Any

from .default_kernel_format_1 import migrate_default_kernel

Fields = dict[str, Any]

FILE_FORMAT = 2


def _add_scores_dropped(fields: Fields) -> Fields:
    """In format 1, `weights_dropped` said that a stream had weights, scores or both."""
    dropped = fields["weights_dropped"]
    if dropped is None:
        return fields | {"scores_dropped": None}
    has_scores = fields["scores"] is not None
    return fields | {
        "weights_dropped": dropped & (not has_scores),
        "scores_dropped": dropped & has_scores,
    }


# MIGRATIONS[n][record_name] upgrades that record from format n to n + 1.
MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    # Format 1 is that of jax_kt 0.1.0.
    1: {
        "Default": migrate_default_kernel,
        "Coreset": lambda fields: _add_scores_dropped(fields) | {"fingerprint": None},
        "Variable": lambda fields: fields | {"sample_dims": (), "levels": None},
    },
}


def migrate_fields(record_name: str, fields: Fields, file_format: int) -> Fields:
    """Upgrade the `fields` of a record from `file_format` to `FILE_FORMAT`."""
    for source_format in range(file_format, FILE_FORMAT):
        if step := MIGRATIONS[source_format].get(record_name):
            fields = step(fields)
    return fields
