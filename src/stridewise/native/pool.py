"""The threads that run an image: the contract, and a generated pool on pthreads for saved models.

The generated pool is `SIZE` words of zeros to begin with. A job offers *seats*. A worker takes one if it comes in time,
and the caller waits only for those that did, so no call depends on a thread being awake, or alive after a fork. Workers
spin for a moment after a job and then sleep. A caller that finds the pool busy works alone.
"""

from typing import Protocol

from stridewise.codegen import Value
from stridewise.codegen.routine import Routine, Words


class Pool(Protocol):
    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        """Call the C function `function(argument)` without the GIL, once on each thread, and wait for all.

        Any number from 1 to `threads` will do, in any order. Several callers may be here at once.
        """


MAX_THREADS = 1024
# In three cache lines: the caller's, the one that workers watch, and the one that they report to.
_HOLDER, _PROCESS, _STARTED = range(3)  # both are process ids, so that a child can tell what its parent left behind
_SEATS, _EPOCH, _SLEEPERS, _FUNCTION, _ARGUMENT = range(8, 13)  # _SEATS is negative to stop
_FINISHED, _HANDLES = 16, 24
SIZE = _HANDLES + MAX_THREADS

_SPINS = 20_000  # under a millisecond: enough to bridge the Python between two calls
_WAIT, _WAKE = 128, 129  # private futexes
_SIGSET_WORDS, _SIG_SETMASK = 16, 2
_ATTRIBUTE_WORDS = 8  # a pthread_attr_t has 56 or 64 bytes
STACK_BYTES = 8 << 20  # kernels keep tiles on the stack, and musl's default is 128 KiB. Only touched pages cost memory


def _futex(k: Routine, word: Words, operation: int, value: Value | int) -> None:
    k.c_long("syscall", 202 if k.target.machine.is_x86 else 98, word, operation, value, 0)


def _work(k: Routine, address: Value) -> None:
    pool, spins = Words(address), k.var(0)
    with k.forever():
        seats = pool.peek(_SEATS)
        k.give(0, when=seats < 0)
        with k.when(seats > 0), k.when(pool.replace(_SEATS, seats, seats - 1)):
            k.invoke(pool[_FUNCTION], pool[_ARGUMENT])
            pool.add(_FINISHED, 1)
            spins.value = 0
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS):
            epoch = pool.peek(_EPOCH)
            pool.add(_SLEEPERS, 1)
            with k.when(pool.peek(_SEATS).eq(0)):
                _futex(k, pool + _EPOCH, _WAIT, epoch)
            pool.add(_SLEEPERS, -1)
            spins.value = 0


def _offer(k: Routine, pool: Words, seats: Value | int, wake: Value | int) -> None:
    pool.swap(_SEATS, seats)
    pool.add(_EPOCH, 1)
    with k.when(pool.peek(_SLEEPERS) > 0):
        _futex(k, pool + _EPOCH, _WAKE, wake)


def _hire(k: Routine, pool: Words, workers: Value) -> None:
    """As many as the system allows. They block all signals, which are the program's own threads' to handle."""
    blocked, before, attributes = k.local(_SIGSET_WORDS), k.local(_SIGSET_WORDS), k.local(_ATTRIBUTE_WORDS)
    k.c_int("pthread_attr_init", attributes)
    k.c_int("pthread_attr_setstacksize", attributes, STACK_BYTES)
    k.c_int("sigfillset", blocked)
    k.c_int("pthread_sigmask", _SIG_SETMASK, blocked, before)
    with k.forever() as leave_if:
        started = pool[_STARTED]
        leave_if(started >= workers)
        leave_if(k.c_int("pthread_create", pool + _HANDLES + started, attributes, k.address_of(_work), pool).ne(0))
        pool[_STARTED] = started + 1
    k.c_int("pthread_sigmask", _SIG_SETMASK, before, 0)
    k.c_int("pthread_attr_destroy", attributes)


def run_on_threads(k: Routine, address: Value, function: Value, argument: Value, threads: Value) -> None:
    """`Pool.run_on_threads`."""
    pool, process = Words(address), k.c_int("getpid")
    holder = pool.peek(_HOLDER)
    with k.when((threads > 1) & holder.ne(process)), k.when(pool.replace(_HOLDER, holder, process)):
        with k.when(pool[_PROCESS].ne(process)):  # the first job, or the first after a fork
            pool[_PROCESS], pool[_STARTED], pool[_SEATS], pool[_SLEEPERS] = process, 0, 0, 0
        seats = threads - 1
        with k.when(pool[_STARTED] < seats):
            _hire(k, pool, seats)
        pool[_FUNCTION], pool[_ARGUMENT], pool[_FINISHED] = function, argument, 0
        _offer(k, pool, seats, seats)
        k.invoke(function, argument)
        taken, spins = seats - pool.swap(_SEATS, 0), k.var(0)
        with k.forever() as leave_if:
            leave_if(pool.peek(_FINISHED) >= taken)
            k.pause()
            spins.value += 1
            with k.when(spins.value > _SPINS // 10):
                k.c_int("sched_yield")
        pool.swap(_HOLDER, 0)
        k.give(0)
    k.invoke(function, argument)


def stop(k: Routine, address: Value) -> None:
    """End the threads. No job may be running."""
    pool = Words(address)
    with k.when(pool[_PROCESS].eq(k.c_int("getpid"))):
        _offer(k, pool, -1, MAX_THREADS)
        with k.loop(pool[_STARTED]) as worker:
            k.c_int("pthread_join", pool[_HANDLES + worker], 0)


ROUTINES = (_work, run_on_threads, stop)
