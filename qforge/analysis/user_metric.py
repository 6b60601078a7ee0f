"""`eval.metric`: the user's own score, such as mAP or WER."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qforge.analysis.predictions import predictions
from qforge.core import events
from qforge.core.errors import UserError, described
from qforge.core.graph import Sample, name_of
from qforge.core.messages import require_known
from qforge.core.plan import QuantPlan
from qforge.core.user_code import import_users_module
from qforge.data import SampleSet
from qforge.engine.network import Network

Result = tuple[str, Sample]
"""A file of the dataset, and the model's outputs for it."""


@dataclass(frozen=True)
class UserMetric:
    name: str
    function: Callable[..., Any]

    def score(
        self, network: Network, plan: QuantPlan, samples: SampleSet, state_pairs: Mapping[str, str]
    ) -> dict[str, float]:
        """An empty plan gives the float model's scores. Results are yielded lazily, as they can be huge."""
        outputs = [name_of(value) for value in network.model.graph.outputs]
        ours: list[Exception] = []

        def results() -> Iterator[Result]:
            try:
                with events.progress(f"Scoring {self.name}", len(samples)) as advance:
                    for result in _by_file(
                        predictions(network, plan, samples, state_pairs, outputs), samples
                    ):
                        yield result
                        advance(1)
            except Exception as error:
                ours.append(error)
                raise

        try:
            return self._numbers(self.function(results(), **self._asked_for(samples)))
        except Exception as error:
            if ours or isinstance(error, UserError):
                raise
            raise UserError(f"eval.metric: {self.name} raised {described(error)}") from error

    def _asked_for(self, samples: SampleSet) -> dict[str, Any]:
        """Passes each photo's place in the input to a function that has a parameter named `geometries`."""
        with suppress(ValueError):  # some built-in functions have no signature
            if "geometries" in inspect.signature(self.function).parameters:
                if (geometries := samples.geometries()) is None:
                    raise UserError(
                        f"eval.metric: {self.name} takes geometries, but the samples are not photos."
                    )
                return {"geometries": dict(zip(samples.names, geometries, strict=True))}
        return {}

    def _numbers(self, value: Any) -> dict[str, float]:
        try:
            named = value if isinstance(value, Mapping) and value else {self.name: value}
            return {str(name): float(number) for name, number in named.items()}
        except (TypeError, ValueError):
            raise UserError(
                f"eval.metric: {self.name} must return a number or a dict of numbers, not {value!r:.80}."
            ) from None


def load_metric(reference: str) -> UserMetric:
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise UserError(f"eval.metric: {reference!r} is not module:function, as in my_metrics:mean_ap.")
    module = import_users_module("eval.metric", module_name)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    require_known(name, functions, f"eval.metric: {module_name} has no function")
    return UserMetric(name, functions[name])


def _by_file(outputs: Iterable[Sample], samples: SampleSet) -> Iterator[Result]:
    """Splits each batch into its files. A file that holds a sequence comes once for each time step."""
    names, size = samples.names, samples.members_per_sample
    if size > 1:
        outputs = (_row(batch, row, size) for batch in outputs for row in range(size))
    elif len(names) != len(samples):
        lengths = [len(sequence) for sequence in samples.sequences()]
        if len(lengths) != len(names):
            raise UserError(
                "eval.metric: the dataset mixes sequences with single time steps. Use only one kind."
            )
        names = [name for name, length in zip(names, lengths, strict=True) for _ in range(length)]
    return zip(names, outputs, strict=False)  # the last batch may have been filled up


def _row(batch: Sample, row: int, size: int) -> Sample:
    for name, array in batch.items():
        if array.shape[:1] != (size,):
            raise UserError(
                f"eval.metric: the output {name!r} has no row for each of a batch's {size} files. "
                "Build at batch 1, or save a whole batch in each file."
            )
    return {name: array[row : row + 1] for name, array in batch.items()}
