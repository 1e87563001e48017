"""What a command has to say, and where it may write."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple


class Report(NamedTuple):
    facts: dict[str, Any]  # for --json
    text: str


def report(facts: dict[str, Any], *paragraphs: str, **more_facts: Any) -> Report:
    """The facts as a table, then the paragraphs. `more_facts` are for JSON alone."""
    width = max(map(len, facts), default=0)
    lines = [f"{name.replace('_', ' '):{width}}  {_shown(value)}" for name, value in facts.items()]
    return Report(_plain(facts | more_facts), "".join(f"{line}\n" for line in (*lines, *paragraphs)))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={_shown(item)}" for name, item in value.items()) or "defaults"
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def _plain(value: Any) -> Any:
    """As strict JSON has it, which lacks infinity and NaN."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_json = math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
    return value if is_json else str(value)


def check_output(path: str | None, *inputs: str | None) -> None:
    """Refuse before any work an output that would replace an input, or that cannot be written."""
    if path is None:
        return
    target = Path(os.path.realpath(path))
    if target.exists() and any(source and os.path.exists(source) and target.samefile(source) for source in inputs):
        raise ValueError(f"the output {path} is also an input, which would be lost")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not (target.is_file() and os.access(target, os.W_OK))
    ):
        raise ValueError(f"cannot write {path}: it is not a file that may be written")
