"""Plants a fault in real code, by changing a few characters of one function's source."""

import inspect
import itertools
import linecache
import sys
import textwrap

_numbers = itertools.count()


def broken(function, old, new):
    """A copy of a plain function, or of a kernel for a GPU or a CPU, with `new` for `old`."""
    plain = getattr(function, "fn", None) or getattr(function, "_emit", function)
    source = inspect.getsource(plain)
    assert old in source, f"{plain.__name__} has changed, and no longer holds {old!r}"
    source = textwrap.dedent(source.replace(old, new))
    # Triton reads a kernel's source again, through `linecache`.
    name, defined = f"<fault {next(_numbers)}>", {}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), vars(sys.modules[plain.__module__]), defined)
    return defined[plain.__name__]


def plant(monkeypatch, owner, name, old, new):
    """Breaks a function of a module, or a method of a class, for the rest of the test."""
    monkeypatch.setattr(owner, name, broken(getattr(owner, name), old, new))
