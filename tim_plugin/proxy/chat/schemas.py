"""What a JSON schema says of a value."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing

from tim_plugin.proxy.chat.literals import parse_literal
from tim_plugin.proxy.errors import unsupported

_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def fits(value: object, schema: Any, param: str) -> bool:
    # The empty registry keeps a remote $ref from being fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        return validator.is_valid(value)
    except Exception as error:  # a malformed schema fails in many ways
        raise unsupported(param, f"Its schema cannot be checked: {str(error)[:300]}") from None


def properties(schema: Any) -> dict[str, list[Any]]:
    """Returns the schemas that each of an object's keys is given, wherever they stand."""
    found: dict[str, list[Any]] = {}
    for part in _parts([schema], schema):
        if isinstance(given := part.get("properties"), dict):
            for key, own in given.items():
                found.setdefault(key, []).append(own)
    return found


def types_of(key: str, schema: Any) -> set[str]:
    """The result is empty if the schema names none for that key."""
    own = properties(schema).get(key) or [part.get("additionalProperties") for part in _parts([schema], schema)]
    allowed: set[str] = set()
    for part in _parts(own, schema):
        allowed.update(name for name in listed(part.get("type")) if isinstance(name, str))
        if "type" not in part:
            values = [part["const"]] if "const" in part else listed(part.get("enum", []))
            allowed.update(*(_TYPES[type(value)] for value in values))
        if part.get("nullable") is True:
            allowed.add("null")
    return allowed


def typed(text: str, allowed: set[str]) -> object:
    """Tags carry only text, so the types that are `allowed` say whether 7 is a number."""
    if allowed == {"string"}:
        return text
    try:
        value = parse_literal(text) if allowed else json.loads(text)
    except ValueError:
        return text
    if isinstance(value, str) and (not allowed or "string" in allowed):
        return text
    if "string" not in allowed:
        return value
    # Where a string will do too, 3.10 is one: the number would lose a digit.
    exact = not isinstance(value, float) or json.dumps(value) == text.strip()
    return value if exact and allowed & _TYPES[type(value)] else text


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parts(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yields these schemas, and all that they refer to or are a union of."""
    waiting = list(schemas)
    seen = set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting.append(_resolve(part.get("$ref"), root))
            for union in ("anyOf", "oneOf", "allOf"):
                waiting += listed(part.get(union))


def _resolve(reference: object, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root
