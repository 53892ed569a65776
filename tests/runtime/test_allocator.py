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
@pytest.mark.parametrize("own", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}])
def test_freed_memory_is_used_again_unless_the_user_says_otherwise(own):
    share = subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | own)
    assert (float(share) < 0.1) == (not own)
