"""YAML with every value left as the text that was typed, for the option parsers to check.

YAML's own guesses are wrong for us: `16:9` is the number 969, `no` is false and `010` is 8.
"""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from emu_gen.errors import InputError

_NULL = "tag:yaml.org,2002:null"
_KEPT_TAGS = (_NULL, "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value.lower() == "prompt" and value.tag == _NULL and value.value:
                    value.tag = self.DEFAULT_SCALAR_TAG  # "null" is a word like any other
                if key.value in seen:  # the library would silently keep the last
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def parse_yaml(text: str, path: Path) -> tuple[Any, Any]:
    """The document's value, and its root node, which knows the line of each part."""
    try:
        loader = _TextLoader(text)
        root = loader.get_single_node()
        return None if root is None else loader.construct_document(root), root
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = "" if "twice" in cause else " Put text with : # [ { or * in quotes, and use no tabs."
        raise InputError(f"{path}{line}: not valid YAML: {cause}.{hint}") from None
