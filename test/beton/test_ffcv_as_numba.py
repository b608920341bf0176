"""Operations written for Numba get its arithmetic, and keep their own module's state."""

import numpy as np
import pytest
from beton_samples import write
from numba_cases import CASES

from spdl_nodes.ffcv import Loader
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Operation

COUNT = 0


class Run(Operation):
    def __init__(self, code):
        self.code = code

    def declare_state_and_memory(self, previous_state):
        return previous_state, AllocationQuery(previous_state.shape, previous_state.dtype)

    def generate_code(self):
        return self.code


@pytest.fixture(scope="module")
def through(tmp_path_factory):
    samples = [{"u": np.array([220, 3], np.uint8)}] * 3
    path = write(tmp_path_factory.mktemp("numba") / "a.beton", samples)
    return lambda code: [batch for (batch,) in Loader(path, 1, 1, pipelines={"u": [Run(code)]})]


@pytest.mark.parametrize("function, values, dtype", CASES)
def test_whole_numbers_widen_as_under_numba(through, function, values, dtype):
    result = through(lambda batch, _: function(batch[0]))[0]
    assert (type(result), result.tolist(), result.dtype) == (np.ndarray, values, dtype)


def test_the_memory_handed_out_widens_too(through):
    def brighten(batch, out):
        out[:] = batch
        out -= 1
        out[0] = np.clip(out[0] + 60, 0, 255)
        return out

    assert through(brighten)[0].tolist() == [[255, 62]]


def test_code_that_draws_reads_and_writes_the_real_globals(through):
    def add_ten():
        global COUNT
        COUNT += 10

    def count(batch, _):
        global COUNT
        add_ten()
        COUNT += np.random.randint(1, 2)
        return COUNT

    before = COUNT
    assert through(count) == [before + 11, before + 22, before + 33]
    assert before + 33 == COUNT
