"""YAML with every value left as the text that was typed, for the option parsers to check.

YAML's own guesses are wrong for us: `16:9` is the number 969, `no` is false and `010` is 8.
"""

import logging
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from emu_gen.errors import InputError

log = logging.getLogger("emu_gen")

_MAX_ALIASED = 1_000_000  # values that aliases may stand for. Each 64 characters count as one more
_COMMENT = re.compile(r"[ \t]+#(.?)")
_NULL = "tag:yaml.org,2002:null"
_KEPT_TAGS = (_NULL, "tag:yaml.org,2002:merge")


class _Problem(yaml.MarkedYAMLError):
    """One of our own refusals. Its message gets no advice to add quotes."""

    def __init__(self, problem: str, where: Any) -> None:
        super().__init__(problem=problem, problem_mark=where.start_mark)


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._sizes: dict[yaml.Node, int] = {}  # of the nodes that have an anchor
        self._size = self._aliased = 0
        self.cut_lines: list[int] = []  # where a comment may have been meant as part of the text

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts what aliases repeat: a few nested ones can stand for billions of values."""
        event, before = self.peek_event(), self._size
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            size = self._sizes.get(node, _MAX_ALIASED + 1)  # with no size yet, it contains itself
            self._size, self._aliased = self._size + size, self._aliased + size
            if self._aliased > _MAX_ALIASED:
                raise _Problem(
                    f"aliases repeat more than the limit of {_MAX_ALIASED:,} values", event
                )
            return node
        self._size += 1
        if isinstance(node, yaml.ScalarNode):
            self._size += len(node.value) // 64
            self._check_for_cut(node, index)
        if event.anchor is not None:
            self._sizes[node] = self._size - before
        return node

    def _check_for_cut(self, node: Any, index: Any) -> None:
        """`seed: 7 # lucky` is a comment. After a prompt, or as in `#1`, it may not be."""
        if node.style is None and (comment := _COMMENT.match(self._text, node.end_mark.index)):
            key = str(getattr(index, "value", "")).lower()
            is_prose = isinstance(index, int) or "prompt" in key or " " in node.value
            if (is_prose and node.value) or comment[1].strip(" #"):
                self.cut_lines.append(node.end_mark.line + 1)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value.lower() == "prompt" and value.tag == _NULL and value.value:
                    value.tag = self.DEFAULT_SCALAR_TAG  # "null" is a word like any other
                if key.value in seen:  # the library would silently keep the last
                    raise _Problem(f"{key.value} is given twice", key)
                seen.add(key.value)
        return node


def parse_yaml(text: str, path: Path) -> tuple[Any, Any]:
    """The document's value, and its root node, which knows the line of each part."""
    try:
        loader = _TextLoader(text)
        root = loader.get_single_node()
        document = None if root is None else loader.construct_document(root)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        if not isinstance(error, _Problem):
            cause = (
                f"not valid YAML: {cause}. Put text with : # [ {{ or * in quotes, and use no tabs"
            )
        raise InputError(f"{path}{line}: {cause}.") from None
    if lines := loader.cut_lines:
        listed = ", ".join(map(str, lines[:8])) + (" and more" if len(lines) > 8 else "")
        log.warning(
            "%s, %s %s: YAML drops ` #` and what follows as a comment. To keep it in the text, "
            "put the whole text in quotes.",
            *(path, "line" if len(lines) == 1 else "lines", listed),
        )
    return document, root
