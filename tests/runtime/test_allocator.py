"""Tuning glibc's malloc to reuse freed memory."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, runner.runtime.allocator
runner.runtime.allocator.tune_allocator()
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    held = [bytearray(2**20) for _ in range(100)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
first, _, third = faults(), faults(), faults()
print(third / first)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("malloc_settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}])
def test_freed_memory_is_reused_unless_the_user_configures_malloc(malloc_settings):
    page_fault_ratio = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=os.environ | malloc_settings
    )
    assert (float(page_fault_ratio) < 0.1) == (not malloc_settings)
