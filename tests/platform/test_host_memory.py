import platform
import resource

import numpy as np
import psutil
import pytest

from embodia.platform import host_memory
from tests import support

SIZE = 2**28


def faults_and_freed_bytes():
    np._core.multiarray._set_madvise_hugepage(False)  # so that a fault is one small page

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        np.ones(SIZE, np.uint8)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    host_memory.keep_freed()
    first, second, held = faults(), faults(), psutil.Process().memory_info().rss
    host_memory.give_back()
    return first, second, held - psutil.Process().memory_info().rss


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is configured")
@pytest.mark.slow
def test_a_freed_array_is_used_again_until_it_is_given_back():
    first, second, freed = support.on_ranks(0, faults_and_freed_bytes)
    assert second < first / 10 and freed > 0.9 * SIZE
