"""The `fastlt` command. Nothing heavy is imported until the arguments have been understood."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from fastlt.cli.arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0, 1 for an error, 2 for bad usage, or 130 after Ctrl-C."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            report = import_module(f"fastlt.cli.{arguments.command}").run(arguments)
        print(
            json.dumps(report.facts) if arguments.json else report.text, end="\n" if arguments.json else "", flush=True
        )
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        is_about_a_file = isinstance(error, OSError) and error.filename
        _complain("error", f"{error.filename}: {error.strerror}" if is_about_a_file else error)  # type: ignore[union-attr]
        return 1
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return 130
    return 0


def _complain(level: str, message: Any) -> None:
    print(f"fastlt: {level}: {' '.join(str(message).split()) or type(message).__name__}", file=sys.stderr)
