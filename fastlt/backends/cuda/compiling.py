"""From a kernel's Python source to machine code: traced inside a Numba CUDA intrinsic, assembled, and cached on disk.

@kernel
def scale(code: Code, x: Reals, count: Long, factor: Real, *, square: bool) -> None:
    for i in code.spread_over_grid(count):
        x[i] = x[i] * factor * (x[i] if square else 1)

device.launch(scale(np.float32, square=True), blocks, x, x.size, 2.0)
"""

import hashlib
import inspect
import marshal
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numba
import numpy as np
from llvmlite import ir

from fastlt.backends.cuda.language import Code, Scalar, element_of, pointer_to
from fastlt.backends.tracing import F32, F64, I32, I64

THREADS = 256
_LOCAL_MEMORY = r"\b[1-9]\d* bytes (?:stack frame|spill \w+)"
_FORMATS = {I32: "i", I64: "q", F32: "f", F64: "d"}  # as `struct` and NumPy spell them


class Binary(NamedTuple):
    cubin: bytes
    entry: bytes  # the kernel's name, as Numba mangles it
    shared_bytes: int


class Kernel:
    """A kernel's source with its precision and options chosen. `resident` blocks should fit a multiprocessor."""

    def __init__(self, body: Callable[..., None], dtype: str, threads: int, resident: int, options: Any) -> None:
        self.body, self.dtype, self.threads, self.resident, self.options = body, dtype, threads, resident, options
        self.name = f"fastlt_{body.__name__.lstrip('_')}"
        self.identity = repr((body.__module__, self.name, dtype, threads, resident, sorted(options.items())))
        _, *parameters = (p for p in inspect.signature(body).parameters.values() if p.kind != p.KEYWORD_ONLY)
        self._annotations = [parameter.annotation for parameter in parameters]
        self.parameter_types: list[ir.Type] = []
        self._each(self._annotations, lambda pointer, element: self.parameter_types.append(I64 if pointer else element))
        self.layout = struct.Struct("".join(_FORMATS[element] for element in self.parameter_types))

    def _each(self, annotations: Iterable[Any], make: Callable[[bool, ir.Type], Any]) -> list[Any]:
        """make(whether it is a pointer, its element) for each parameter. A NamedTuple of kinds is a group of them."""
        made = []
        for annotation in annotations:
            if get_args(annotation):
                _, form, element = get_args(annotation)
                made.append(make(form == "pointer", element or element_of(self.dtype)))
            else:
                made.append(annotation(*self._each(annotation.__annotations__.values(), make)))
        return made

    def trace(self, builder: ir.IRBuilder, arguments: Sequence[ir.Value], capability: tuple[int, int]) -> int:
        """Emit the kernel's instructions, and return the bytes of shared memory that they use."""
        code, values = Code(builder, self.dtype, self.threads, capability), (Scalar(builder, a) for a in arguments)

        def parameter(pointer: bool, element: ir.Type) -> Any:
            return pointer_to(code, next(values), element) if pointer else next(values)

        self.body(code, *self._each(self._annotations, parameter), **self.options)
        return code.shared_bytes


def kernel(body: Callable[..., None]) -> Callable[..., Kernel]:
    """Turn `body(code, *parameters, **options)` into `choose(dtype, threads=, resident=, **options)`.

    Options must be hashable, and their repr must identify them from one process to the next.
    """

    @cache
    @wraps(body)
    def choose(dtype: Any, threads: int = THREADS, resident: int = 1, **options: Any) -> Kernel:
        return Kernel(body, np.dtype(dtype).name, threads, resident, options)

    return choose


def _compile(source: Kernel, capability: tuple[int, int], resident: int) -> tuple[bytes, int]:
    """The kernel in NVVM's form for link-time optimisation, and its bytes of shared memory."""
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))  # numba-cuda looks it up; NumPy 2.5 dropped it
    from numba import cuda
    from numba.cuda.extending import intrinsic

    shared_bytes = []

    @intrinsic
    def emit(_: Any, arguments: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            values = [builder.extract_value(args[0], index) for index in range(len(arguments))]
            shared_bytes.append(source.trace(builder, values, capability))
            return context.get_dummy_value()

        return numba.types.void(arguments), codegen

    def entry(arguments: Any) -> None:
        emit(arguments)

    arguments = numba.types.Tuple([numba.from_dtype(np.dtype(letter)) for letter in source.layout.format])
    entry.__name__ = entry.__qualname__ = source.name  # for profilers
    options = {"cc": capability, "launch_bounds": (source.threads, resident)}
    return cuda.compile(entry, (arguments,), device=False, abi="numba", output="ltoir", **options)[0], shared_bytes[0]


def _assemble(code: bytes, capability: tuple[int, int]) -> tuple[bytes, str]:
    """Machine code, and the assembler's report.

    The driver would refuse the PTX of a newer toolkit. The linker would take it, but with calls that cost registers.
    """
    from cuda.core import Linker, LinkerOptions, ObjectCode

    arch = "sm_{}{}".format(*capability)
    options = LinkerOptions(arch=arch, link_time_optimization=True, verbose=True, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ltoir(code), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


def compile_for(source: Kernel, capability: tuple[int, int]) -> tuple[Binary, list[str]]:
    """The machine code, and what the assembler could not keep in registers. This needs no GPU.

    It is made for as many resident blocks, up to those wanted, as leave a thread enough registers.
    """
    for resident in range(source.resident, 0, -1):
        code, shared_bytes = _compile(source, capability, resident)
        cubin, report = _assemble(code, capability)
        if not (local_memory := re.findall(_LOCAL_MEMORY, report)):
            break
    (entry,) = re.findall(r"Compiling entry function '(\w+)'", report)
    return Binary(cubin, entry.encode(), shared_bytes), local_memory


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(version("numba-cuda").encode())
    for pattern in ("backends/*.py", "backends/cpu/routines.py", "backends/cuda/*.py", "formulas/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_file(source: Kernel, capability: tuple[int, int]) -> Path:
    """In NUMBA_CACHE_DIR, or else in the user's cache folder."""
    from numba.misc.appdirs import user_cache_dir

    tag = hashlib.sha256(repr((source.identity, capability, marshal.version, _source_digest())).encode()).hexdigest()[
        :32
    ]
    return Path(numba.config.CACHE_DIR or user_cache_dir("numba", False), "fastlt-cuda", f"{source.name}.{tag}")


def build(source: Kernel, capability: tuple[int, int]) -> Binary:
    """The kernel's machine code, from the cache if it is there and whole."""
    path = _cache_file(source, capability)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return Binary(*marshal.loads(stored[32:]))
    binary, _ = compile_for(source, capability)
    record = marshal.dumps(tuple(binary))
    with suppress(OSError):  # a folder that cannot be written costs the next process a compilation, and nothing more
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(record).digest() + record)
        os.replace(file.name, path)
    return binary
