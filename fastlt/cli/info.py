"""`fastlt info`."""

import platform
from argparse import Namespace
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import fastlt
from fastlt.cli.report import Report, report


def run(arguments: Namespace) -> Report:
    return report(machine()) if arguments.saved is None else _saved_file(arguments.saved)


def _saved_file(path: str) -> Report:
    from fastlt.cli.models import describe
    from fastlt.io import archive

    content, notes, version, written_by = archive.read(path)
    facts = {"format_version": version, "written_by": f"fastlt {written_by}"}
    if notes.get("index_base") is not None:
        facts["index_base"] = notes["index_base"]
    if isinstance(content, fastlt.Certificate):
        return report(describe(content.model) | facts, "", str(content), certificate=content.to_dict())
    return report(describe(content) | facts)


def machine() -> dict[str, Any]:
    from llvmlite.binding import get_host_cpu_name

    from fastlt.backends.cpu.team import thread_count
    from fastlt.backends.cpu.vectors import REGISTER_BYTES

    return {
        "fastlt": fastlt.__version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("numba", "numpy", "scipy", "scikit-learn")},
        "cpu": f"{platform.machine()} {get_host_cpu_name()}",
        "vector_bits": 8 * REGISTER_BYTES,
        "threads": thread_count(None),
        "gpu": _gpu(),
        **_compile_cache(),
    }


def _gpu() -> str:
    try:
        device = import_module("fastlt.backends.cuda.driver").get_device(0)
    except RuntimeError as error:
        return f"none ({error})"
    return f"{device.model}, compute capability {'.'.join(map(str, device.capability))}"


def _compile_cache() -> dict[str, Any]:
    from fastlt.backends.cpu.sweeps import sweep

    if (folder := sweep.stats.cache_path) is None:
        return {"compile_cache": "none: set NUMBA_CACHE_DIR to a folder that can be written"}
    return {"compile_cache": folder, "cached_functions": len(list(Path(folder).glob("*.nbc")))}
