"""From a YAML file, its parents and `key=value` overrides to a `Job`."""

import difflib
import io
import reprlib
import typing
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ...checkpoints.folder import Folder
from ..errors import JobError, storage_errors
from ..run.status import STATUS_FILE
from .job import Job

JOB_FILE = "job.yaml"
MAX_FILE_BYTES = 2**16
# `launcher` is torchrun's entry point, and `recorded` holds a run's notes on itself.
_NOT_SETTINGS = ("extends", "launcher", "recorded")
_SECTIONS = {
    section: {
        key: hint
        for variant in typing.get_args(field.annotation) or [field.annotation]
        for key, hint in typing.get_type_hints(variant).items()
    }
    for section, field in Job.model_fields.items()
}
_TYPES = {f"{name}.{key}": hint for name, keys in _SECTIONS.items() for key, hint in keys.items()}


def load_job(name: str, overrides: Sequence[str] = ()) -> Job:
    """`name` is a file, a shipped job or a run. Later wins: defaults, parent, file, overrides."""
    if (flat := _of_run(name.removesuffix(f"/{JOB_FILE}"))) is None:
        path = find_file(name, Path())
        flat = {"run.dir": f"runs/{path.stem}"} | _read(path, ())
    return job_from(flat | parse_overrides(overrides))


def _of_run(url: str) -> dict[str, Any] | None:
    """A run's own job, to be resumed wherever the run now lies."""
    if "://" not in url and not Path(url, STATUS_FILE).expanduser().is_file():
        return None
    with storage_errors(url):
        content = Folder(url).read(JOB_FILE)
    if content is None:
        raise JobError(f"{url} is not a run: it has no {JOB_FILE}")
    where = f"{url}/{JOB_FILE}"
    return _flatten(_parse(content, where), where) | {"run.dir": url, "run.stop_at_step": None}


def job_from(flat: dict[str, Any]) -> Job:
    """From settings by their dotted keys."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for key, value in ({"model.kind": "slotstack"} | flat).items():
        section, _, field = key.partition(".")
        sections[section][field] = value
    try:
        return Job.model_validate(sections)
    except ValidationError as error:
        raise JobError(_explain(error)) from None


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    flat = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise JobError(f"{override!r} is not of the form key=value, as train.steps=100 is")
        key = _known(key.strip(), "the command line")
        # Text is taken as typed: to YAML, `*.jsonl` is an alias and `1.10` is a number.
        is_text = _TYPES[key] is str or (str in typing.get_args(_TYPES[key]) and text != "null")
        flat[key] = _shaped(key, text if is_text else _parse(text, key))
    return flat


def dump_yaml(content: dict[str, Any]) -> bytes:
    yaml, out = YAML(), io.BytesIO()
    yaml.width = MAX_FILE_BYTES
    yaml.dump(content, out)
    return out.getvalue()


def find_file(name: str, beside: Path, shelf: str = "", but: Path | None = None) -> Path:
    """A YAML file of the user's, or else a shipped one, which may have `but`'s name."""
    shipped = Path(str(files("slotstack.jobs")), shelf)
    path = beside / Path(name).expanduser()
    for candidate in (path, Path(f"{path}.yaml"), shipped / name, shipped / f"{name}.yaml"):
        if candidate.is_file() and not (but and candidate.samefile(but)):
            return candidate
    names = ", ".join(sorted(each.stem for each in shipped.glob("*.yaml")))
    raise JobError(f"there is no file {path}, and the shipped {shelf or 'jobs'} are: {names}")


def read_yaml(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise JobError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a file of settings")
    return _parse(path.read_bytes(), str(path))


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise JobError(f"{path} extends itself")
    content = read_yaml(path)
    flat = _flatten(content, str(path))
    if (parent := content.get("extends")) is None:
        return flat
    if not isinstance(parent, str):
        raise JobError(f"{path}: extends takes the name of one job")
    found = find_file(parent, path.parent, but=path)
    return _read(found, (*children, path.resolve())) | flat


def _flatten(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise JobError(f"{where} holds no settings, such as `train:` with `steps: 100` under it")
    flat: dict[str, Any] = {}
    for name, values in content.items():
        if name in _NOT_SETTINGS or (name in _SECTIONS and values in (None, {})):
            continue
        is_section = isinstance(values, dict) and values
        entries = {f"{name}.{k}": v for k, v in values.items()} if is_section else {name: values}
        for key, value in entries.items():
            if key in flat:
                raise JobError(f"{where} sets {key} twice")
            flat[key] = _shaped(_known(str(key), where), value)
    return flat


def _parse(text: str | bytes, where: str) -> Any:
    # YAML 1.2, in which 4e-4 is a number and a key may stand only once.
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value ")[0]
        raise JobError(f"{where}{line}: {problem}") from None
    except RecursionError:
        raise JobError(f"{where} is nested too deeply; a job has two levels") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise JobError(f"{where} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def _known(key: str, where: str) -> str:
    if key in _TYPES:
        return key
    if key in _SECTIONS:
        raise JobError(f"{where}: {key} is a section, with keys {', '.join(_SECTIONS[key])}")
    # A right name in the wrong section is nearer than any respelling.
    misplaced = [known for known in _TYPES if known.partition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key.lower(), misplaced or [*_TYPES, "extends"], 1, 0)[0]
    raise JobError(f"{where}: there is no key {key}; did you mean {nearest}?")


def _shaped(key: str, value: Any) -> Any:
    is_list = typing.get_origin(_TYPES[key]) is tuple
    items = value if is_list and isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, dict | list) or (isinstance(item, bool) and _TYPES[key] is not bool):
            raise JobError(f"{key} cannot be {reprlib.repr(value)}")
    return items if is_list else value


def _explain(error: ValidationError) -> str:
    problems: dict[str, list[Any]] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        named = [part for part in path[1:] if f"{path[0]}.{part}" in _TYPES]
        problems.setdefault(".".join(path[:1] + named[:1]), []).append(problem)
    lines = []
    for key, (first, *others) in problems.items():
        if first["type"] == "value_error":
            lines.append(f"{key}{'.' if key else ''}{first['ctx']['error']}")
        elif first["type"] == "union_tag_invalid":
            lines.append(f"{key}.kind should be one of {first['ctx']['expected_tags']}")
        elif first["type"] == "unexpected_keyword_argument":
            lines.append(f"{key} is not a setting of a {first['loc'][1]}")
        elif first["type"] == "missing":
            lines.append(f"{key} must be set")
        else:
            wanted = " or ".join(each["msg"].removeprefix("Input ") for each in (first, *others))
            lines.append(f"{key} {wanted} (it is {reprlib.repr(first['input'])})")
    return "; ".join(lines)
