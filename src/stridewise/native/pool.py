"""The threads that run an image: the contract, and a generated pool for saved models.

The generated pool is `SIZE` words of zeros to begin with, and any number of models and callers may share it. A job
offers *seats*. A worker takes one if it comes in time, and the caller waits only for those that did, so no call depends
on a thread being awake, or alive after a fork. Callers that overlap divide the cores, and with as many callers as cores
each works alone. A worker without a job soon gives way to other threads, and then sleeps.
"""

from typing import Protocol

from stridewise.codegen import I64, Value
from stridewise.codegen.routine import Routine, Words


class Pool(Protocol):
    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        """Call the kernel or routine `function(argument)` without the GIL, once on each thread, and wait for all.

        Any number from 1 to `threads` will do, in any order. Several callers may be here at once.
        """


MAX_THREADS = 1024
# The callers' cache line. _PROCESS lets a child tell what its parent left, and is negative while that is cleared.
_PROCESS, _CORES, _CALLERS, _CROWD, _CALM, _HIRING, _STARTED = range(7)
_EPOCH, _SLEEPERS, _SPINNERS, _STOPPED, _USED = range(8, 13)  # the workers' line; _USED counts the jobs ever taken
_JOBS, _MOST_JOBS = 16, 64
_TAKEN, _SEATS, _FUNCTION, _ARGUMENT, _FINISHED, _JOB = 0, 1, 2, 3, 8, 16  # workers report to a line of its own
_HANDLES = _JOBS + _MOST_JOBS * _JOB
SIZE = _HANDLES + MAX_THREADS

_SPINS, _YIELDS = 1000, 200  # about 20 and 100 microseconds: enough to bridge the Python between two calls
_PATIENCE = 4  # jobs with fewer callers beside them, until the others count as gone


def _job(pool: Words, number: Value) -> Words:
    return pool + _JOBS + number * _JOB


def _relax(k: Routine, spins: Value) -> None:
    k.pause()
    with k.when(spins > _SPINS):
        k.c_int("sched_yield")


def _work(k: Routine, address: Value) -> None:
    pool, spins = Words(address), k.var(0)
    pool.add(_SPINNERS, 1)
    with k.forever():
        k.give(0, when=pool.peek(_STOPPED).ne(0))
        with k.loop(pool.peek(_USED)) as number:
            job = _job(pool, number)
            seats = job.peek(_SEATS)
            with k.when(seats > 0), k.when(job.replace(_SEATS, seats, seats - 1)):
                pool.add(_SPINNERS, -1)
                k.invoke(job[_FUNCTION], job[_ARGUMENT])
                pool.add(_SPINNERS, 1)
                job.add(_FINISHED, 1)
                spins.value = 0
        spins.value += 1
        _relax(k, spins.value)
        with k.when(spins.value > _SPINS + _YIELDS):
            epoch = pool.peek(_EPOCH)
            pool.add(_SLEEPERS, 1)
            pool.add(_SPINNERS, -1)
            waiting = k.var(pool.peek(_STOPPED))
            with k.loop(pool.peek(_USED)) as number:
                waiting.value |= _job(pool, number).peek(_SEATS)
            with k.when(waiting.value.eq(0)):
                k.c_long("sleep_on", pool + _EPOCH, epoch)
            pool.add(_SPINNERS, 1)
            pool.add(_SLEEPERS, -1)
            spins.value = 0


def _wake(k: Routine, pool: Words, count: Value) -> None:
    with k.when((count > 0) & (pool.peek(_SLEEPERS) > 0)):
        pool.add(_EPOCH, 1)
        k.c_long("wake_sleepers", pool + _EPOCH, count)


def _hire(k: Routine, pool: Words, workers: Value) -> None:
    """As many as the system allows."""
    with k.forever() as leave_if:
        started = pool[_STARTED]
        leave_if(started >= workers)
        leave_if(k.c_long("start_thread", k.address_of(_work), pool, started, pool + _HANDLES + started).ne(0))
        pool[_STARTED] = started + 1


def _is_ready(k: Routine, pool: Words) -> Value:
    """The first job clears the pool, and so does the first after a fork."""
    process, owner = k.c_int("getpid"), pool.peek(_PROCESS)
    with k.when(owner.ne(process) & owner.ne(-process)), k.when(pool.replace(_PROCESS, owner, -process)):
        k.c_long("memset", pool + _CALLERS, 0, I64.size * (_HANDLES - _CALLERS))
        pool.swap(_PROCESS, process)
    return pool.peek(_PROCESS).eq(process)


def _crowd(k: Routine, pool: Words, callers: Value) -> Value:
    """How many callers there have been lately. One that is between two calls will want its core back at once."""
    with k.when((callers >= pool.peek(_CROWD)) | (pool.add(_CALM, 1) >= _PATIENCE)):
        pool.swap(_CROWD, callers)
        pool.swap(_CALM, 0)
    return k.max(pool.peek(_CROWD), callers)


def _share(k: Routine, address: Value, function: Value, argument: Value, threads: Value, callers: Value) -> None:
    """Run a job with this caller's part of the cores. Returns whether it has, which it need not if that is one."""
    pool = Words(address)
    cores, crowd = k.max(pool[_CORES], threads), _crowd(k, pool, callers)
    seats = k.min(threads, cores // crowd) - 1
    k.give(0, when=seats < 1)
    with k.when(pool.peek(_STARTED) < seats * crowd), k.when(pool.replace(_HIRING, 0, 1)):
        _hire(k, pool, k.min(seats * crowd, MAX_THREADS))
        pool.swap(_HIRING, 0)
    with k.loop(_MOST_JOBS) as number:
        job = _job(pool, number)
        with k.when(job.peek(_TAKEN).eq(0)), k.when(job.replace(_TAKEN, 0, 1)):
            with k.forever() as leave_if:
                used = pool.peek(_USED)
                leave_if(used > number)
                pool.replace(_USED, used, number + 1)
            job[_FUNCTION], job[_ARGUMENT], job[_FINISHED] = function, argument, 0
            job.swap(_SEATS, seats)
            _wake(k, pool, seats - pool.peek(_SPINNERS))
            k.invoke(function, argument)
            taken, spins = seats - job.swap(_SEATS, 0), k.var(0)
            with k.forever() as leave_if:
                leave_if(job.peek(_FINISHED) >= taken)
                spins.value += 1
                _relax(k, spins.value)
            job.swap(_TAKEN, 0)
            k.give(1)


def run_on_threads(k: Routine, address: Value, function: Value, argument: Value, threads: Value) -> None:
    """`Pool.run_on_threads`."""
    pool = Words(address)
    with k.when(threads > 1), k.when(_is_ready(k, pool)):
        with k.when(k.invoke(_share, pool, function, argument, threads, pool.add(_CALLERS, 1) + 1).eq(0)):
            k.invoke(function, argument)
        pool.add(_CALLERS, -1)
        k.give(0)
    k.invoke(function, argument)


def stop(k: Routine, address: Value) -> None:
    """End the threads. No job may be running."""
    pool = Words(address)
    with k.when(pool[_PROCESS].eq(k.c_int("getpid"))):
        pool.swap(_STOPPED, 1)
        _wake(k, pool, pool[_STARTED])
        with k.loop(pool[_STARTED]) as worker:
            k.c_long("join_thread", pool[_HANDLES + worker])


def open_pool(k: Routine, cores: Value) -> None:
    """Returns a pool whose callers divide so many cores, or as many as one of them asks for; or 0."""
    pool = Words(k.c_long("aligned_alloc", 64, I64.size * SIZE))
    k.give(0, when=pool.address.eq(0))
    pool[_PROCESS], pool[_CORES] = 0, cores
    k.give(pool.address)


def close_pool(k: Routine, address: Value) -> None:
    k.invoke(stop, address)
    k.c_long("free", address)


ROUTINES = (_work, _share, run_on_threads, stop, open_pool, close_pool)
