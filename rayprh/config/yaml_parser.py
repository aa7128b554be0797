"""Parse YAML settings strictly, with errors that name the line."""

import re
from typing import Any

import yaml

from rayprh.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_NODES = 1_000_000  # After aliases are expanded; more than a file of MAX_FILE_BYTES has without them.


def _count_expanded_nodes(node: yaml.Node, counts: dict[int, int]) -> int:
    if id(node) not in counts:
        counts[id(node)] = MAX_NODES + 1  # What an alias to an enclosing node expands to.
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        counts[id(node)] = 1 + sum(_count_expanded_nodes(child, counts) for child in children)
    return counts[id(node)]


class _StrictLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _count_expanded_nodes(node, {}) > MAX_NODES:
            message = f"its aliases expand to more than {MAX_NODES:,} values"
            raise yaml.MarkedYAMLError(None, None, message, None)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key {key.value!r}", key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else super().construct_yaml_int(node)


class _StrictDumper(yaml.SafeDumper):
    pass


# YAML 1.1 reads 5e-4 as a string, 010 as octal and 2027-01-02 as a date.
_EXPONENT_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _resolver in (_StrictLoader, _StrictDumper):
    _resolver.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_PATTERN, list("-+.0123456789"))
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_yaml_int)


def parse_yaml(text: bytes | str, origin: object) -> Any:
    """Parse `text`.

    Raises:
        InputError: It is malformed, repeats a key, or exceeds `MAX_NODES`. The message includes `origin`.
    """
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply") from None


def format_yaml(value: Any) -> str:
    """Return `value` as YAML that round-trips through `parse_yaml`."""
    return yaml.dump(value, Dumper=_StrictDumper, sort_keys=False, default_flow_style=None, width=110)
