"""Reading decoded JSON in which any value may be missing or of the wrong type. Nothing here raises."""

from typing import Any

JsonObject = dict[str, Any]


def as_dict(value: Any) -> JsonObject:
    """The value if it is an object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def dicts(value: Any) -> list[JsonObject]:
    """The objects in a list. Anything but a list has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_str(value: Any) -> str:
    """The value if it is a string, or else an empty one."""
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int | None:
    """The value if it is a whole number that a trace can hold: not negative, and within 32 bits."""
    return value if type(value) is int and 0 <= value < 2**31 else None


def first(mapping: JsonObject, *names: str) -> Any:
    """The value of the first of these names that has one."""
    for name in names:
        if (value := mapping.get(name)) is not None and value != "":
            return value
    return None


def without_none(**members: Any) -> JsonObject:
    """An object with those of the members that are not None."""
    return {name: value for name, value in members.items() if value is not None}
