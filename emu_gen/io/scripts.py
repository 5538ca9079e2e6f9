"""Source code given in place of a prompt file or a config, such as BAAI's Python configs."""

import ast
import re
import warnings
from pathlib import Path

from emu_gen.errors import InputError
from emu_gen.io.option_names import BAAI_DOCS

_SUFFIXES = (
    *(".py", ".ipynb", ".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".bat", ".cmd", ".ps1"),
    *(".js", ".ts", ".c", ".h", ".cpp", ".cu", ".rs", ".go", ".java", ".rb", ".r", ".lua", ".sql"),
    *(".html", ".htm", ".xml", ".svg", ".css", ".tex", ".toml", ".ini"),
)
_START = re.compile(r"\s*(#!\s?/|<!doctype |<\?xml )", re.IGNORECASE)
_BAAI_SETTING = re.compile(r"^(vq_path|task_type|sampling_params)\s*=", re.MULTILINE)
_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.FunctionDef, ast.ClassDef)
_LONGEST_SCRIPT = 200_000  # characters


def refuse(path: Path, text: str, remedy: str) -> None:
    """Raises if the file is source code, by its name or by its content."""
    if path.suffix.lower() in _SUFFIXES or _START.match(text) or _is_python(text):
        if _BAAI_SETTING.search(text):
            raise InputError(f"{path} is one of BAAI's Python configs. {remedy} {BAAI_DOCS}")
        raise InputError(f"{path} is a script or source file. {remedy}")


def _is_python(text: str) -> bool:
    """A prompt such as `import taxes` is valid Python too, so one statement is not enough."""
    if len(text) > _LONGEST_SCRIPT:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return sum(isinstance(one, _STATEMENTS) for one in statements) >= 2
