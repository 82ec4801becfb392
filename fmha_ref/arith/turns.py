"""Threads that come back from compiled code take turns at the GIL, and wait for their turn without sleeping.

A thread that finds the GIL taken goes to sleep, and waking it takes longer than the Python between two compiled
steps: about 80 microseconds in a virtual machine. So 16 threads would spend their time waking each other. Here a
thread first spins until no other has come back before it, and then finds the GIL free.

The turn is a counter, which is odd while it is taken. It is only a hint, and the GIL still does the locking. A thread
stops waiting if the counter stands still, as it does when its holder sleeps or runs Python for long.
"""

import ctypes

from llvmlite import binding, ir
from numba.core import cgutils, compiler, pythonapi

_SYMBOL = "fmha_ref_turn"  # by name, since cached code cannot hold an address
_PATIENCE = 2**20  # loads of a counter that stands still: about half a millisecond
_WORD = ir.IntType(64)
_MIDDLE = 16  # the counter has a cache line to itself
_counter = (ctypes.c_int64 * (2 * _MIDDLE))()
binding.add_symbol(_SYMBOL, ctypes.addressof(_counter) + 8 * _MIDDLE)


def pass_turn() -> None:
    """For a thread that is about to wait for something else."""
    _counter[_MIDDLE] = (_counter[_MIDDLE] | 1) + 1


class TurnTakingCompiler(compiler.Compiler):
    """numba's compiler, with other code where a function that Python calls gives up the GIL and takes it again."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx  # this function's own copy
        context.get_python_api = lambda builder: _TurnTakingApi(context, builder)


class _TurnTakingApi(pythonapi.PythonAPI):
    def save_thread(self) -> ir.Value:
        state = super().save_thread()
        builder = self.builder
        counter = self._counter()
        taken = builder.or_(builder.load_atomic(counter, "monotonic", 8), _WORD(1))
        builder.store_atomic(builder.add(taken, _WORD(1)), counter, "monotonic", 8)
        return state

    def restore_thread(self, thread_state: ir.Value) -> None:
        builder = self.builder
        counter = self._counter()
        last_seen = cgutils.alloca_once_value(builder, _WORD(0))
        waited = cgutils.alloca_once_value(builder, _WORD(0))
        waiting, done = (builder.append_basic_block(name) for name in ("waiting", "done"))
        builder.branch(waiting)

        builder.position_at_end(waiting)
        seen = builder.load_atomic(counter, "monotonic", 8)
        with builder.if_then(builder.not_(builder.trunc(seen, cgutils.bool_t))):
            exchanged = builder.cmpxchg(counter, seen, builder.add(seen, _WORD(1)), "monotonic")
            builder.cbranch(builder.extract_value(exchanged, 1), done, waiting)
        stands_still = builder.icmp_unsigned("==", seen, builder.load(last_seen))
        loads = builder.select(stands_still, builder.add(builder.load(waited), _WORD(1)), _WORD(0))
        builder.store(loads, waited)
        builder.store(seen, last_seen)
        builder.cbranch(builder.icmp_unsigned("<", loads, _WORD(_PATIENCE)), waiting, done)

        builder.position_at_end(done)
        super().restore_thread(thread_state)

    def _counter(self) -> ir.GlobalVariable:
        return self.module.globals.get(_SYMBOL) or ir.GlobalVariable(self.module, _WORD, _SYMBOL)
