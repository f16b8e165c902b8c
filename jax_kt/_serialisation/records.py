"""Conversion between objects and the fields of their records, as the schema defines it."""

import types
import typing
from typing import Any

from jaxtyping import jaxtyped

from .._validation import format_value
from .migrations import Fields, migrate_fields
from .schema import RECORDS

RECORD_NAMES = {record.cls: name for name, record in RECORDS.items()}


class IncompatibleFileError(Exception):
    """The file is intact, but cannot be loaded with this version, configuration or `like`."""


def get_fields(value: Any) -> Fields:
    """The attributes of an instance of a record's class, by stored name."""
    record = RECORDS[RECORD_NAMES[type(value)]]
    return {name: getattr(value, field.attribute) for name, field in record.fields.items()}


def build_record(record_name: str, fields: Fields, file_format: int) -> Any:
    """Build and check the object that has these `fields` in `file_format`."""
    record = RECORDS[record_name]
    fields = migrate_fields(record_name, fields, file_format)
    if fields.keys() != record.fields.keys():
        raise ValueError(f"{record_name} has fields {list(fields)}, expected {list(record.fields)}")
    attributes = {field.attribute: fields[name] for name, field in record.fields.items()}
    if issubclass(record.cls, tuple):
        value = record.cls(**attributes)
    else:
        # A constructor takes the user's arguments, which are not the fields.
        value = object.__new__(record.cls)
        for attribute, attribute_value in attributes.items():
            object.__setattr__(value, attribute, attribute_value)
    check_record(value)
    return value


def check_record(value: Any) -> None:
    """Raise `ValueError` if an instance of a record's class does not satisfy the schema."""
    record_name = RECORD_NAMES[type(value)]
    record = RECORDS[record_name]
    with jaxtyped("context"):  # pyright: ignore[reportGeneralTypeIssues]
        for name, field_value in get_fields(value).items():
            annotation = record.fields[name].annotation
            if not _matches_annotation(field_value, annotation):
                raise ValueError(
                    f"{record_name}.{name} is {format_value(field_value)}, expected {annotation}"
                )
    if record.check is not None:
        record.check(value)


# Under the import hook of jaxtyping, each call would otherwise forget the axis lengths.
@typing.no_type_check
def _matches_annotation(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_matches_annotation(value, option) for option in arguments)
    if origin is None:
        return isinstance(value, annotation) and not (annotation is int and isinstance(value, bool))
    if not isinstance(value, origin):
        return False
    if origin is dict:
        return _matches_annotation(list(value.items()), list[tuple[arguments]])
    if origin is list or arguments[-1] is ...:
        return all(_matches_annotation(item, arguments[0]) for item in value)
    return len(value) == len(arguments) and all(map(_matches_annotation, value, arguments))
