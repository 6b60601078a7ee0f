"""On a GPU a reconstruction step is bound by kernel launches. Fuse the quantizers, then replay it whole."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from qforge import events
from qforge.engine.fake_quant import Arithmetic

Step = Callable[[], None]

_CHECKED_STEPS = 3
_TOLERANCE = 0.05  # TF32 and reordered sums flip a few codes; a wrong kernel or a stale buffer does far more


class Replayable(Protocol):
    """A training step with static shapes, whose state can be reset in place."""

    def use(self, arithmetic: Arithmetic) -> None: ...

    def load(self, step: int) -> None: ...

    def step(self) -> None: ...

    def rewind(self, step: int) -> None: ...

    def fingerprint(self) -> list[Tensor]: ...


def fused_arithmetic() -> Arithmetic:
    try:
        from qforge.engine.fused_quant import FusedArithmetic
    except ImportError:  # torch ships Triton on Linux only; the graph alone saves most of the time
        return Arithmetic()
    return FusedArithmetic()


def capture(step: Step) -> Step:
    """Records one step as a CUDA graph. It runs a few times first, to compile kernels and size buffers."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def accelerated(training: Replayable, steps: int, record: Callable[[Step], Step] = capture) -> Step:
    """The fast step if its first results match the eager one's; else, with a warning, the eager step."""
    seed = int(torch.randint(2**31, ()))

    def trial(step: Step) -> list[Tensor]:
        first = max(steps - _CHECKED_STEPS, 0)  # late in the schedule, where the regulariser is at work
        training.rewind(first)
        torch.manual_seed(seed)
        for number in range(first, steps):
            training.load(number)
            step()
        return training.fingerprint()

    expected = trial(training.step)
    try:
        training.use(fused_arithmetic())
        fast = record(training.step)
        agrees = all(
            (ours - theirs).norm() <= _TOLERANCE * theirs.norm()
            for ours, theirs in zip(trial(fast), expected, strict=True)
        )
        fault = "" if agrees else "its first steps differ from the eager ones"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and CUDA's capture each have error types of their own
        fault = f"{type(error).__name__}: {error}"
    training.rewind(0)
    if not fault:
        return fast
    events.warn(f"The CUDA fast path is off for this block, which trains eagerly: {fault}")
    training.use(Arithmetic())
    return training.step
