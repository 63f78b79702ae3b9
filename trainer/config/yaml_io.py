"""Settings are read as YAML 1.2, in which `4e-4` is a number, `no` is text and a key stands once.

PyYAML knows only 1.1, so it is given 1.2's rules for what an unquoted value means.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer
from yaml.constructor import ConstructorError

from ..errors import JobError

MAX_FILE_BYTES = 2**16

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(\d[\d_]*|0b[01_]+|0o[0-7_]+|0x[\da-fA-F_]+)",
    "float": r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


# libyaml's own composer would overflow the C stack on deep nesting, where Python's raises.
class _Loader(Composer, yaml.CSafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: str | bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if isinstance(event := self.peek_event(), yaml.ScalarEvent | yaml.CollectionStartEvent):
            self.anchors.pop(event.anchor or "", None)  # a later anchor may take the same name
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                problem = f'found duplicate key "{key.value}"'
                raise ConstructorError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return node


class _TextLoader(_Loader):
    """This loader leaves decimals, such as `1.10`, as they were typed."""


class _Dumper(yaml.SafeDumper):
    """This dumper quotes any text that either version would take for something else."""


def _integer(_: _Loader, node: yaml.Node) -> int:
    digits = node.value.replace("_", "")
    return int(digits, 10 if digits.lstrip("+-").isdigit() else 0)  # a leading 0 is not octal


for _name, _pattern in _UNQUOTED.items():
    for _user in (_Loader, _Dumper):
        _user.add_implicit_resolver(_TAG + _name, re.compile(rf"({_pattern})\Z", re.ASCII), None)
_Loader.add_constructor(_TAG + "int", _integer)
_TextLoader.add_constructor(_TAG + "float", lambda _, node: node.value)


def parse_yaml(text: str | bytes, where: str, decimals_as_text: bool = False) -> Any:
    try:
        return yaml.load(text, _TextLoader if decimals_as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{where}{line}: {error.problem}") from None
    except RecursionError:
        raise JobError(f"{where} is nested too deeply; a job has two levels") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise JobError(f"{where} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def read_settings(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise JobError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a file of settings")
    return path.read_bytes()


def dump_yaml(content: dict[str, Any]) -> bytes:
    text = yaml.dump(
        content, None, _Dumper, sort_keys=False, width=MAX_FILE_BYTES, allow_unicode=True
    )
    return text.encode()
