"""Compiling a kernel for this processor, and running it on several threads."""

import concurrent.futures
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_capsules._backend import tensorflow

_compiling = threading.Lock()  # LLVM's context is shared, and replicas run at once


class Target(NamedTuple):
    processor: str
    features: str
    lanes: int


class Stage(NamedTuple):
    function: Any
    words: Any
    arguments: Any  # kept alive, as the words hold only their addresses


class _ArrayKind(NamedTuple):
    rank: int
    floating: bool


@functools.cache
def target() -> Target:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    return Target(
        llvm.get_host_cpu_name(), features.flatten(), 16 if features.get("avx512f") else 8
    )


def lanes() -> int:
    """The floats in one vector."""
    return target().lanes


def thread_count() -> int:
    """As many as TensorFlow gives one op."""
    asked = tensorflow().config.threading.get_intra_op_parallelism_threads()
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    asked = asked or (from_environment.isdecimal() and int(from_environment))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(asked or cores or 1, 1)


def kernel(emit: Callable[..., None]) -> Callable[..., Stage]:
    """Make `emit(code, *arguments)` a function from its arguments to a stage for `run_stages`.

    It sees NumPy arrays (float32 or int64) as `Array`s, also within lists. Any other argument is a
    constant, for each value of which the kernel is compiled once.
    """

    @functools.wraps(emit)
    def bind(*arguments: Any) -> Stage:
        words = [0, 0]
        kinds = tuple(_describe(argument, words) for argument in arguments)
        with _compiling:
            function, _ = _compiled(emit, kinds, target())
        return Stage(function, (ctypes.c_int64 * len(words))(*words), arguments)

    return bind


def run_stages(stages: Iterable[Stage]) -> None:
    """One after the other. The threads wake once for all of them, as waking one is slow."""
    listed, helpers = list(stages), thread_count() - 1

    def work() -> None:
        for stage in listed:
            stage.function(stage.words)

    futures = [_pool(helpers, os.getpid()).submit(work) for _ in range(helpers)]
    work()  # when it returns every task is done, and a late helper finds none
    for future in futures:
        future.cancel()


class _Several(tuple[Any, ...]):
    """The kinds of the members of a list."""


def _describe(argument: Any, words: list[int]) -> Any:
    """What the compiled code depends on. The rest is added to `words`."""
    if isinstance(argument, list):
        return _Several(_describe(member, words) for member in argument)
    if not isinstance(argument, np.ndarray):
        return argument
    if argument.dtype not in (np.float32, np.int64):
        raise TypeError(f"A kernel takes float32 and int64 arrays. Received: {argument.dtype}")
    strides = (stride // argument.itemsize for stride in argument.strides)
    words += [argument.ctypes.data, *argument.shape, *strides]
    return _ArrayKind(argument.ndim, argument.dtype == np.float32)


@functools.cache
def _pool(threads: int, process: int) -> concurrent.futures.Executor:
    """One for each process, as a fork has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(threads, "keras_capsules")


@functools.cache
def _compiled(emit: Callable[..., None], kinds: tuple[Any, ...], wanted: Target) -> tuple[Any, Any]:
    """The function, which releases Python's lock as it runs, and the engine that holds its code."""
    from llvmlite import binding as llvm

    from keras_capsules.ops.fast.fused._code import Array, Code

    def argument(kind: Any, words: Iterator[Any]) -> Any:
        if isinstance(kind, _Several):
            return [argument(member, words) for member in kind]
        return Array(code, words, *kind) if isinstance(kind, _ArrayKind) else kind

    code = Code(wanted.lanes)
    emit(code, *argument(_Several(kinds), code.words()))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        wanted.processor, wanted.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(code.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables to registers; the code is otherwise as it should be
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine
