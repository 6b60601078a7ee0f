"""The CUDA fast path: fused quantizers, and a whole training iteration replayed as one CUDA graph.

Without it, an iteration spends most of its time launching kernels.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor

from qforge.core import events
from qforge.core.errors import CheckFailed
from qforge.engine.fake_quant import Arithmetic

Step = Callable[[], None]

_CHECKED_ITERATIONS = 3
_TOLERANCE = 0.01  # far above what reordered sums do, far below a wrong kernel or a stale buffer


class Replayable(Protocol):
    """Training whose iterations have static shapes, and whose state can be reset in place."""

    def use(self, arithmetic: Arithmetic) -> None: ...

    def load(self, iteration: int) -> None: ...

    def step(self) -> None: ...

    def rewind(self, step: int) -> None: ...

    def fingerprint(self) -> list[Tensor]: ...


def fused_arithmetic() -> Arithmetic:
    from qforge.engine.fused_quant import FusedArithmetic  # torch ships Triton on Linux only

    return FusedArithmetic()


def capture(step: Step) -> Step:
    """Records one iteration as a CUDA graph. It runs twice first, to compile kernels and size buffers."""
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
        # Older torch leaves the generator unusable after a failed capture.
        generator.graphsafe_set_state(unused_state)
        raise
    finally:
        main.wait_stream(side)
    return graph.replay


def accelerated(training: Replayable, iterations: int, record: Callable[[Step], Step] = capture) -> Step:
    """The fastest way to run an iteration that passes the self-check. Each that fails gives a warning.

    The training is left at its start and the random state as it was, whichever is chosen.
    """
    for make_arithmetic, without_it in (
        (fused_arithmetic, "The CUDA fast path leaves out its fused kernels"),
        (Arithmetic, "The CUDA fast path is off for a block, which trains eagerly"),
    ):
        try:
            return _checked(training, iterations, make_arithmetic(), record)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and CUDA's capture each have error types of their own
            events.warn(f"{without_it}. {type(error).__name__}: {error}")
        finally:
            training.rewind(0)
    training.use(Arithmetic())
    return training.step


def _checked(
    training: Replayable, iterations: int, arithmetic: Arithmetic, record: Callable[[Step], Step]
) -> Step:
    """Compares each kernel with plain torch, and then the recording with eager runs of those kernels.

    Both sides always get the very same inputs. If they ran independently they would soon differ by several
    percent even when both are right: a last bit flips one code, which flips many in the next layer.
    """

    def trial(step: Step) -> list[Tensor]:
        results = []
        with borrowed_randomness():
            # The last iterations, in which the regulariser is active.
            for number in range(iterations)[-_CHECKED_ITERATIONS:]:
                training.rewind(number)
                training.load(number)
                step()
                results.append(training.fingerprint())
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    kernels, replay = _Comparison(), _Comparison()
    training.use(_AgainstPlain(arithmetic, kernels))
    expected = trial(training.step)
    kernels.require_agreement()
    training.use(arithmetic)
    with borrowed_randomness():
        fast = record(training.step)
    replay.add("a replayed step", trial(fast), expected)
    replay.require_agreement()
    return fast


class _Comparison:
    """Relative errors, each summed over all results of its kind, as a single result may be near zero."""

    def __init__(self) -> None:
        self._squares: dict[tuple[str, int], Tensor] = {}

    def add(self, name: str, actual: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> None:
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if ours is not None and theirs is not None:
                squares = torch.stack([(ours - theirs).norm(), theirs.norm()]).double().square()
                self._squares[name, index] = self._squares.get((name, index), 0) + squares

    def require_agreement(self) -> None:
        for (name, _), (error, size) in self._squares.items():
            if not error <= _TOLERANCE**2 * size:
                raise CheckFailed(f"{name} differs from eager torch")


class _AgainstPlain(Arithmetic):
    """Gives the results of `tested`, and shows the comparison what plain torch makes of the same call."""

    def __init__(self, tested: Arithmetic, comparison: _Comparison) -> None:
        def both(name: str, *arguments: object) -> object:
            results = [getattr(arithmetic, name)(*arguments) for arithmetic in (tested, Arithmetic())]
            comparison.add(name, *(each if isinstance(each, tuple) else [each] for each in results))
            return results[0]

        for name in ("quantize", "quantize_backward", "soft_round", "soft_round_backward"):
            setattr(self, name, partial(both, name))


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all blocks: cuBLAS keeps a workspace for every stream that it has ever seen."""
    return torch.cuda.Stream(device)


def borrowed_randomness() -> AbstractContextManager[None]:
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
