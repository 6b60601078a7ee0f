"""The held-out samples of `eval.dataset`, prepared as the calibration samples are."""

from collections.abc import Sequence

from qforge.config.inputs import input_config
from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.datasets import open_dataset
from qforge.data.labels import Labels, find_labels
from qforge.data.members import EVALUATION_SPLITS, fed_inputs, first_folders, size_limit
from qforge.data.pairing import InputNames
from qforge.data.samples import SampleSet
from qforge.data.sources import Request, find_members, open_sources, refuse_unused_bits, stated_format
from qforge.data.subsets import spread


def open_evaluation(config: BuildConfig, inputs: Sequence[TensorSpec]) -> SampleSet | None:
    if not config.eval.dataset:
        return None
    fed, streaming = fed_inputs(config, inputs), bool(config.quant.state_pairs)
    archive = open_dataset(config.eval.dataset)
    requests = [
        Request(
            spec, archive, config.calibration.format or stated_format(input_config(config, spec.name)), True
        )
        for spec in fed
    ]
    sources = open_sources(config, find_members(config, requests, EVALUATION_SPLITS), one_for_all=False)
    names = list(sources[0].members)
    if len(sources) > 1:  # s0/a.npy is the sample s0, and is not of a class s0
        input_names = InputNames([spec.name for spec in fed])
        names = [input_names.split(name)[1] + ".npz" for name in names]
    try:
        labels = find_labels(archive, names, config.eval.class_names)
        places = _chosen(config, names, labels)
        classes = labels.of([names[place] for place in places]) if labels else None
    except UserError as error:
        if config.eval.task in ("auto", "classification"):
            raise
        events.warn(f"Going on without class labels. {error}")
        places, classes = _chosen(config, names, None), None
    samples = SampleSet([source.at(places) for source in sources], fed, streaming=streaming, labels=classes)
    refuse_unused_bits(samples)
    return samples


def _chosen(config: BuildConfig, names: list[str], labels: Labels | None) -> list[int]:
    limit = size_limit(config.eval.size, "eval.size")
    places = list(range(len(names)))
    if labels and labels.selects:
        places = [place for place in places if names[place] in labels.by_member]
    if limit is None or config.quant.state_pairs or not config.calibration.spread:
        return places[:limit]
    return [places[index] for index in spread(first_folders([names[place] for place in places]), limit)]
