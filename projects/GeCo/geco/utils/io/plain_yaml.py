"""Safe YAML for configs, studies and dataset descriptions: only mappings, lists and strings."""

from pathlib import Path
from typing import Any

import yaml

from geco.errors import GeCoError
from geco.utils.io.text import read_file

_MAX_VALUES = 100_000  # with aliases, a few lines can expand to billions


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as strings. YAML would read the directory 2024_01 as 202401, and class `no` as false."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, int] = {}  # the value count of each composed node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode and not tag.endswith(":merge") else tag

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        is_alias, line = self.check_event(yaml.AliasEvent), self.peek_event().start_mark.line + 1
        node = super().compose_node(parent, index)
        assert node is not None
        if is_alias:
            if node not in self._sizes:
                raise yaml.YAMLError(f"the alias in line {line} refers to the value that holds it.")
            return node
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _reject_duplicate_keys([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        self._sizes[node] = 1 + sum(self._sizes[child] for child in children)
        if self._sizes[node] > _MAX_VALUES:
            raise yaml.YAMLError(f"from line {line} on it expands to more than {_MAX_VALUES:,} values.")
        return node


def _reject_duplicate_keys(keys: list[yaml.Node]) -> None:
    """Raise if `keys` has a duplicate, whose first value YAML would drop silently."""
    seen = set()
    for key in keys:
        if str(key.value) in seen:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}. Merge them.")
        seen.add(str(key.value))


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise GeCoError(f"{source} is not plain YAML in UTF-8: {error}") from error


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_file(path), path)


def is_blank(value: Any) -> bool:
    """Return whether `value` is one of YAML's spellings of null."""
    return value in (None, "", "~", "null", "Null", "NULL")
