"""The version of a function, which is part of the key under which its results are shared."""

import secrets
import sys
import weakref
from contextlib import suppress
from functools import reduce
from types import FunctionType

from fabula.bus.code.fingerprints import compute_fingerprint
from fabula.bus.code.references import is_constant, is_user_defined, iterate_code, iterate_references
from fabula.bus.log.requests import hash_text

_tokens: dict[int, str] = {}  # by the id of a live object


def compute_code_version(code: object, owner: object) -> str:
    """Return a digest that changes if `code` may behave differently. `owner` is the factory or actor that holds it.

    A module-level function has the same version in every process. A closure or an object may hold any data, so it takes
    the identity of `owner`. If that is not a module-level definition either, the version is valid in this process only.
    """
    parts: list[object] = [_identify_definition(code) or _identify_definition(owner) or _get_token(owner)]
    for value in iterate_references(code):  # this covers what has changed since the import, as in a notebook
        if is_constant(value):
            parts.append(value)
        elif isinstance(value, FunctionType) and is_user_defined(value):
            blocks = iterate_code(value.__code__)
            parts += ((block.co_code, block.co_names, [*filter(is_constant, block.co_consts)]) for block in blocks)
    return hash_text(ascii(parts))


def _identify_definition(definition: object) -> str | None:
    """Return the name and fingerprint of a module-level function or class, or None if there are none."""
    module_name, name = getattr(definition, "__module__", ""), getattr(definition, "__qualname__", "")
    exported = reduce(lambda parent, part: getattr(parent, part, None), name.split("."), sys.modules.get(module_name))
    fingerprint = compute_fingerprint(module_name) if exported is definition else None
    return fingerprint and f"{module_name}:{name} {fingerprint}"


def _get_token(owner: object) -> str:
    if not (token := _tokens.get(id(owner))):
        token = secrets.token_hex(8)
        with suppress(TypeError):  # without weak references its id could be reused, so the token is used once
            weakref.finalize(owner, _tokens.pop, id(owner), None)
            _tokens[id(owner)] = token
    return token
