import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from worldengine.runtime.lazy import Lazy


def test_many_readers_share_one_computation():
    runs, allowed = [], Event()
    lazy = Lazy(lambda: runs.append(allowed.wait(30)) or len(runs)).start()
    with ThreadPoolExecutor(4) as readers:
        reads = [readers.submit(lazy) for _ in range(4)]
        allowed.set()
    assert ([read.result() for read in reads], runs) == ([1] * 4, [True])


def test_a_failure_is_not_kept():
    divisors = iter([0, 2])
    lazy = Lazy(lambda: 6 / next(divisors))
    with pytest.raises(ZeroDivisionError):
        lazy()
    assert lazy() == 3


def test_a_result_lets_its_inputs_go_and_pickles_as_itself():
    values = np.ones(3)
    lazy, alive = Lazy(values.sum), weakref.ref(values)
    del values
    assert alive() is not None
    assert pickle.loads(pickle.dumps(lazy)) == 3
    assert alive() is None
