"""Does what could leave a CUDA graph pointing at freed memory, and then replays the graphs.

python -m tests.cuda.graphs STEP
"""

import sys

import pytest
import torch

from emu_gen.engine.graphs import Graphs


class Model:
    """One product stands for a pass. It is the workspace of cuBLAS that is at stake."""

    def __init__(self):
        self.graphs = Graphs()
        self.weight = torch.eye(512, device="cuda", dtype=torch.bfloat16)

    def run(self, rows, bytes_in_capture=0):
        def step(x, table):
            hidden = x @ self.weight
            if torch.cuda.is_current_stream_capturing():
                x.new_empty(bytes_in_capture, dtype=torch.uint8)
            return hidden

        x = torch.ones(rows, 512, device="cuda", dtype=torch.bfloat16)
        with self.graphs.capturing_at_once():
            self.graphs.run(step, x, x[0])
        torch.cuda.empty_cache()
        torch.cuda.synchronize()


def out_of_memory_in_a_capture():
    model = Model()
    model.run(2)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        model.run(4, bytes_in_capture=2**40)
    model.run(2)
    del failure  # and with its traceback, the graph that failed
    model.run(2)
    model.run(2)
    model.run(4)


def a_second_model_grows_its_cache():
    first, second = Model(), Model()
    first.run(2)
    second.run(2)
    second.graphs.clear()
    torch.cuda.empty_cache()
    first.run(2)


def many_models_come_and_go():
    """More of them than torch has streams."""
    first, allocated = Model(), []
    first.run(2)
    for _ in range(40):
        Model().run(2)
        torch.cuda.empty_cache()
        first.run(2)
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] == allocated[0], allocated


def other_code_captures_on_every_stream():
    model = Model()
    model.run(2)
    for _ in range(40):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            model.weight + 1
    torch.cuda.empty_cache()
    model.run(2)


STEPS = {
    step.__name__: step
    for step in (
        out_of_memory_in_a_capture,
        a_second_model_grows_its_cache,
        many_models_come_and_go,
        other_code_captures_on_every_stream,
    )
}

if __name__ == "__main__":
    STEPS[sys.argv[1]]()
