"""Compiling a kernel for this processor, and running it on several threads."""

from __future__ import annotations

import concurrent.futures
import ctypes
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keras_capsules._backend import tensorflow

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine

    from keras_capsules.kernels._language import Code, Value

_compiling = threading.Lock()  # LLVM's context is shared, and replicas run at once
if hasattr(os, "register_at_fork"):  # a child must inherit neither a held lock nor half a compile
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Target(NamedTuple):
    processor: str
    features: str
    lanes: int


class Stage(NamedTuple):
    """A compiled kernel, and the arrays to call it with."""

    address: int
    arrays: list[np.ndarray]


class Parallel(NamedTuple):
    """Chains of stages that do not depend on each other.

    One thread takes a whole chain, whose data then need not travel between the cores' caches.
    """

    chains: list[Iterable[Stage]]


class _ArrayKind(NamedTuple):
    rank: int
    floating: bool


class _GroupKind(NamedTuple):
    container: type  # `list`, or a dataclass
    members: tuple[object, ...]


@functools.cache
def target() -> Target:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    width = 16 if features.get("avx512f") else 8
    return Target(llvm.get_host_cpu_name(), features.flatten(), width)


def lanes() -> int:
    """Return the number of floats in one vector."""
    return target().lanes


def thread_count() -> int:
    """Return the number of threads that TensorFlow gives one op."""
    configured = tensorflow().config.threading.get_intra_op_parallelism_threads()
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    configured = configured or (from_environment.isdecimal() and int(from_environment))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(configured or cores or 1, 1)


def kernel(emit: Callable[..., None]) -> Callable[..., Stage]:
    """Make `emit(code, *arguments)` a function from its arguments to a stage of a `Program`.

    It sees NumPy arrays (float32 or int64) as `Array`s, also within lists and dataclasses. Any
    other argument is a constant, for each value of which the kernel is compiled once.
    """

    @functools.wraps(emit)
    def bind(*arguments: object) -> Stage:
        arrays: list[np.ndarray] = []
        kinds = tuple(_describe(argument, arrays) for argument in arguments)
        with _compiling:
            return Stage(_compiled(emit, kinds, target())[0], arrays)

    return bind


def _describe(argument: object, arrays: list[np.ndarray]) -> object:
    """Return what the compiled code depends on, and append the argument's arrays to `arrays`."""
    if isinstance(argument, list) or dataclasses.is_dataclass(argument):
        members = argument if isinstance(argument, list) else vars(argument).values()
        return _GroupKind(type(argument), tuple(_describe(member, arrays) for member in members))
    if not isinstance(argument, np.ndarray):
        return argument
    if argument.dtype not in (np.float32, np.int64):
        raise TypeError(f"A kernel takes float32 and int64 arrays. Received: {argument.dtype}")
    arrays.append(argument)
    return _ArrayKind(argument.ndim, argument.dtype == np.float32)


class _ArgumentTable:
    """The numbers that the kernels read, with addresses counted from the start of their array."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._numbers = {id(array.base): number for number, array in enumerate(arrays)}
        self.words: list[int] = []
        self.relocations: list[tuple[int, int]] = []  # the position of an address, and its array
        self.tables: list[np.ndarray] = []  # other arrays, whose addresses are absolute

    def write(self, part: Stage | Parallel | Iterable[Stage | Parallel]) -> int:
        """Add the words of a stage or a list of them. Return the address of their code."""
        words, start = self.words, len(self.words)
        words += [0, 0]
        if isinstance(part, Stage):
            for array in part.arrays:
                self._write_array(array)
            return part.address
        members = list(part.chains if isinstance(part, Parallel) else part)
        words += [len(members)] + [0, 0] * len(members)
        for index, member in enumerate(members):
            words[start + 2 * index + 4] = len(words) - start
            words[start + 2 * index + 3] = self.write(member)
        with _compiling:
            return _compiled(_call_each, (isinstance(part, Parallel),), target())[0]

    def _write_array(self, array: np.ndarray) -> None:
        start, number = 0, self._numbers.get(id(array.base))
        if number is not None:
            start = self._arrays[number].ctypes.data
            self.relocations.append((len(self.words), number))
        elif any(np.may_share_memory(array, other) for other in self._arrays):
            raise RuntimeError("A kernel's argument has lost track of its tensor.")
        else:
            self.tables.append(array)
        strides = (stride // array.itemsize for stride in array.strides)
        self.words += [array.ctypes.data - start, *array.shape, *strides]


class Program:
    """Stages that run one after the other, on `arrays` or on any others of the same shapes.

    Python takes no part between them, and the threads wake once for all: both are slow.
    Each of `arrays` must be a view with a different `base`, which identifies the stages' views.
    """

    def __init__(self, stages: Iterable[Stage | Parallel], arrays: Sequence[np.ndarray]) -> None:
        table = _ArgumentTable(arrays)
        self._start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(table.write(stages))
        self._words, self._tables = np.array(table.words, "int64"), table.tables
        self._positions, self._numbers = np.array(table.relocations, "int64").reshape(-1, 2).T

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        words, workers = self._words.copy(), thread_count() - 1
        starts = np.array([array.ctypes.data for array in arrays], "int64")
        words[self._positions] += starts[self._numbers]

        def work(alive: Sequence[np.ndarray] = arrays) -> None:
            self._start(words.ctypes.data)  # without Python's lock

        futures = [_pool(workers, os.getpid()).submit(work) for _ in range(workers)]
        work()  # when it returns every task is done, and a late worker finds none
        for future in futures:
            future.cancel()


def _call_each(code: Code, as_tasks: bool) -> None:
    code.call_each(as_tasks)


@functools.cache
def _pool(threads: int, process: int) -> concurrent.futures.Executor:
    """Return this process's pool. A fork has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(threads, "keras_capsules")


@functools.cache
def _compiled(
    emit: Callable[..., None], kinds: tuple[object, ...], host: Target
) -> tuple[int, ExecutionEngine]:
    """Compile a kernel. Return its address, and the engine that holds its code."""
    from llvmlite import binding as llvm

    from keras_capsules.kernels._language import Array, Code

    def argument(kind: object, words: Iterator[Value]) -> object:
        if isinstance(kind, _GroupKind):
            members = [argument(member, words) for member in kind.members]
            return members if kind.container is list else kind.container(*members)
        return Array(code, words, *kind) if isinstance(kind, _ArrayKind) else kind

    code = Code(host.lanes)
    words = code.words()
    emit(code, *(argument(kind, words) for kind in kinds))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        host.processor, host.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(code.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine.get_function_address("kernel"), engine
