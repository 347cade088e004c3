"""Compiles kernels with llvmlite, keeps their code on disk, and runs them on torch's threads."""

import ctypes
import struct
import sys
from array import array
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import llvmlite.binding as llvm
import torch
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
from torch import Tensor

from backends.exl2.kernels.code_cache import cached_code
from backends.exl2.kernels.cpu.ir import IrFunction
from backends.exl2.kernels.cpu.targets import TARGETS, Isa
from backends.exl2.kernels.matrices import KernelUnavailable

Source = Callable[..., None]  # writes a kernel, given an IrFunction and its constants
# Memory is passed as its address, and None as 0.
Argument: TypeAlias = "Tensor | array[int] | int | float | None"
Launch = Callable[[], None]  # works on what its tensors hold when it is called
_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}


class HostKernel:
    """A loaded kernel. A call runs so many blocks of it, and returns once they are done."""

    def __init__(self, address: int, engine: object) -> None:
        self._address = address
        self._engine = engine  # owns the code
        self._parallel_for = _parallel_for()

    def __call__(self, blocks: int, *arguments: Argument) -> None:
        self.bind(blocks, *arguments)()

    def bind(self, blocks: int, *arguments: Argument) -> Launch:
        """That call, ready to be made any number of times."""
        words = array("q", [0, blocks, 0, *map(_word, arguments)])
        return partial(self._launch, words, keep_alive=arguments)

    def _launch(self, words: "array[int]", keep_alive: object) -> None:
        """`IrFunction` says what the words are."""
        threads = min(words[1], torch.get_num_threads())
        words[0], words[2] = 0, threads
        self._parallel_for(0, threads, 1, self._address, words.buffer_info()[0])


def in_turn(*launches: Launch) -> Launch:
    def launch_all() -> None:
        for launch in launches:
            launch()

    return launch_all


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if argument is None:
        return 0
    if isinstance(argument, array):
        return argument.buffer_info()[0]
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument.data_ptr()


@cache
def _parallel_for() -> Any:
    """From torch's stable C interface. Threads of our own would fight its own for the cores."""
    name = _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 5
    return function


class Compiler:
    """Makes kernels for one kind of CPU, by default of this machine's architecture."""

    def __init__(self, target: Isa, cpu: str = "", triple: str = "") -> None:
        self.target = target
        self._cpu = cpu  # LLVM's name for it, by which it tunes the code
        self._triple = triple or llvm.get_process_triple()
        self._kernels: dict[tuple[Hashable, ...], HostKernel] = {}

    def kernel(self, source: Source, *constants: Hashable) -> HostKernel:
        """The kernel that `source` writes for these constants, whose `repr` must tell all."""
        if (key := (source, *constants)) not in self._kernels:
            name, machine = source.__name__, (self._triple, self._cpu, self._features())
            inputs = llvmlite.__version__, machine, constants, _sources()
            code = cached_code(f"cpu-{name}", inputs, lambda: self.compile(source, *constants))
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            self._kernels[key] = HostKernel(engine.get_function_address(name), engine)
        return self._kernels[key]

    def compile(self, source: Source, *constants: Hashable) -> bytes:
        """The kernel as an object file."""
        source(function := IrFunction(source.__name__), *constants)
        module, machine = llvm.parse_assembly(str(function.module)), self._machine()
        module.triple, module.data_layout = self._triple, str(machine.target_data)
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = False  # the sources do both
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))

    def _features(self) -> str:
        """The target's, and none that a named CPU would have but this one has turned off."""
        absent = [name for name, is_on in _host_features().items() if self._cpu and not is_on]
        return ",".join([*map("-{}".format, absent), *map("+{}".format, self.target.features)])

    def _machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self._triple)
        return target.create_target_machine(self._cpu, self._features(), jit=True)


@cache
def _sources() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


@cache
def _host_features() -> dict[str, bool]:
    if __cpu_features__.get("ASIMD"):  # on ARM, LLVM does not look for the dot product
        return {"neon": True, "dotprod": __cpu_features__["ASIMDDP"]}
    return dict(sorted(llvm.get_host_cpu_features().items()))


def host_targets() -> list[Isa]:
    """Those that this CPU can run, the fastest first."""
    present = {name for name, is_on in _host_features().items() if is_on}
    return [target for target in TARGETS if present.issuperset(target.features)]


@cache
def host_compiler() -> Compiler:
    """Raises KernelUnavailable if the kernels cannot run here."""
    try:
        _parallel_for()
        llvm.check_jit_execution()
        targets = host_targets()
    except (OSError, AttributeError, RuntimeError) as error:  # ctypes raises the first two
        raise KernelUnavailable(f"compiled code cannot run here ({error})") from error
    if not targets:
        raise KernelUnavailable("this CPU has neither AVX2 nor NEON's dot product")
    return Compiler(targets[0], llvm.get_host_cpu_name())
