"""On a GPU a reconstruction step is bound by kernel launches. Fuse the quantizers, then replay it whole."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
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
    from qforge.engine.fused_quant import FusedArithmetic  # torch ships Triton on Linux only

    return FusedArithmetic()


def capture(step: Step) -> Step:
    """Records one step as a CUDA graph. It runs twice first, to compile kernels and size buffers."""
    device = torch.cuda.current_device()
    main, side, graph = torch.cuda.current_stream(), _side_stream(device), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[device]
    unused_state = generator.clone_state()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):  # `torch.cuda.graph` does not switch back after a failure
            step()
            with _waiting_forbidden():  # an exception here is far cheaper than a broken capture
                step()
            with torch.cuda.graph(graph, stream=side):
                step()
    except Exception:
        generator.graphsafe_set_state(unused_state)  # older torch leaves it refusing all eager draws
        raise
    finally:
        main.wait_stream(side)
    return graph.replay


def accelerated(training: Replayable, steps: int, record: Callable[[Step], Step] = capture) -> Step:
    """The fastest step whose first results match the eager one's, with a warning for each one passed over.

    The training is left at its start and the random state as it was, whichever is chosen.
    """

    def trial(step: Step) -> list[Tensor]:
        first = max(steps - _CHECKED_STEPS, 0)  # late in the schedule, where the regulariser is at work
        training.rewind(first)
        with _borrowed_randomness():
            for number in range(first, steps):
                training.load(number)
                step()
        results = training.fingerprint()
        training.rewind(0)
        return results

    expected = trial(training.step)
    for arithmetic, without_it in (
        (fused_arithmetic, "The CUDA fast path leaves out its fused kernels"),
        (Arithmetic, "The CUDA fast path is off for a block, which trains eagerly"),
    ):
        try:
            training.use(arithmetic())
            with _borrowed_randomness():
                fast = record(training.step)
            if _agree(trial(fast), expected):
                return fast
            fault = "its first steps differ from the eager ones"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and CUDA's capture each have error types of their own
            fault = f"{type(error).__name__}: {error}"
        events.warn(f"{without_it}: {fault}")
    training.rewind(0)
    return training.step


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    return all(
        (ours - theirs).norm() <= _TOLERANCE * theirs.norm()
        for ours, theirs in zip(actual, expected, strict=True)
    )


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all blocks: cuBLAS keeps a workspace for every stream that it has ever seen."""
    return torch.cuda.Stream(device)


def _borrowed_randomness() -> AbstractContextManager[None]:
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Raises where the host would wait for the device, which a CUDA graph cannot record."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
