"""Reads --api-key-file: a YAML mapping from each tenant's name to its key or list of keys.

A scalar is taken as it is written, so neither a key 0123 nor a name `no` becomes something else first. Messages give
lines and quote nothing, since in a damaged file anything may be a key.
"""

from collections.abc import Container

import yaml

from triptych_common.rpc import tenants
from triptych_common.settings.parsers import one_key

_NULL = "tag:yaml.org,2002:null"


def read_key_file(content: bytes, taken: Container[str] = ()) -> dict[str, str]:
    """The tenant of each key. `taken` are keys that have another use. Raises a ValueError that says what is wrong."""
    by_key: dict[str, str] = {}
    names: set[str] = set()
    for name_node, keys_node in _mapping(content).value:
        if (name := _name(name_node)) in names:
            raise _fault(name_node, "the name is there twice; give a tenant's keys as one list")
        names.add(name)
        for node in keys_node.value if isinstance(keys_node, yaml.SequenceNode) else [keys_node]:
            if (key := _key(node)) in taken:
                raise _fault(node, "the key is also given as --api-key, --peer-api-key or --trusted-peer-key")
            if by_key.setdefault(key, name) != name:
                raise _fault(node, "an earlier tenant has the same key")
    return by_key


def _mapping(content: bytes) -> yaml.MappingNode:
    try:
        document = yaml.compose(content, yaml.CSafeLoader)  # libyaml's errors quote nothing.
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        advice = "; indent with spaces, not tabs" if b"\t" in content else ""
        raise ValueError(f"not valid YAML{where}: {problem}{advice}") from None
    except yaml.YAMLError:
        raise ValueError("not text in UTF-8 or UTF-16") from None
    if not isinstance(document, yaml.MappingNode):
        raise ValueError("expected lines such as `NAME: KEY`, with a space after the colon, or `{}` for no tenants")
    return document


def _name(node: yaml.Node) -> str:
    name = node.value.strip() if isinstance(node, yaml.ScalarNode) else ""
    if not tenants.is_name(name):
        raise _fault(node, f"a name must be 1 to {tenants.MAX_NAME_CHARS} printable characters")
    if not tenants.cache_scope(name):
        raise _fault(node, "names of the form key-N stand for the keys of --api-key; choose another")
    return name


def _key(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _fault(node, "expected a key or a list of keys")
    if node.tag == _NULL or not node.value.strip():
        raise _fault(node, "the key is missing; put it in quotes if it starts with #, ! or &")
    if len(node.value.split()) > 1:
        raise _fault(node, "a key has no spaces; write several as [KEY, KEY]")
    try:
        return one_key(node.value.strip())[0]
    except ValueError as error:
        raise _fault(node, str(error)) from None


def _fault(node: yaml.Node, message: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {message}")
