"""The generated pool, linked into a C program."""

import platform
import shutil
import subprocess

import pytest

from stridewise.codegen import host_target
from stridewise.codegen.compiler import object_code
from stridewise.codegen.module import Module
from stridewise.codegen.routine import source_of, symbol_of
from stridewise.codegen.system import layer
from stridewise.native import pool

pytestmark = pytest.mark.skipif(host_target() is None or not shutil.which("cc"), reason="needs kernels and cc")

# The default stack is set to musl's. Both threads stay in the job until both have come, so one is a worker.
PROGRAM = """
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
long run(long *pool, void (*job)(void *), void *argument, long threads);
static long pool[SIZE];
static atomic_int arrived;

static void job(void *unused) {
    volatile char tiles[1 << 20];
    for (long i = sizeof tiles - 1; i >= 0; i -= 512) tiles[i] = 1;
    for (arrived++; arrived < 2;) {}
}

int main(void) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    return pthread_setattr_default_np(&small) || run(pool, job, 0, 2);
}
"""


def test_workers_have_a_large_stack_whatever_the_default(tmp_path):
    module = Module(platform.machine())
    for routine in pool.ROUTINES:
        module.add_object(object_code(source_of(routine, host_target())))
    module.layers["linux"] = layer(platform.machine(), "linux")
    (tmp_path / "pool.o").write_bytes(module.relocatable({"run": symbol_of(pool.run_on_threads)}))
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", f"-DSIZE={pool.SIZE}", "main.c", "pool.o", "-pthread"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True, timeout=60)
