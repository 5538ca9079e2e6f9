"""Running a command in this process."""

import json

from emu_gen.cli.main import main


def succeeds(capsys, *arguments):
    """Standard output and standard error."""
    status = main([str(one) for one in arguments])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return printed


def reports(capsys, *arguments):
    return json.loads(succeeds(capsys, *arguments, "--json").out)


def refuses(capsys, *arguments):
    """The message, which is short and has standard error to itself."""
    status = main([str(one) for one in arguments])
    printed = capsys.readouterr()
    assert (status, printed.out) == (2, "")
    assert len(printed.err.splitlines()) <= 2
    return printed.err
