"""The held-out samples of `eval.dataset`, prepared as the calibration samples are."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from qforge.config.enums import TaskName
from qforge.config.inputs import DataSettings, input_config
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.archive import Archive
from qforge.data.datasets import open_dataset
from qforge.data.decoded import DecodedOnce
from qforge.data.labels import find_labels
from qforge.data.members import EVALUATION_SPLITS, fed_inputs, first_folders, size_limit
from qforge.data.objects.reading import find_annotations, ground_truth
from qforge.data.pairing import InputNames
from qforge.data.samples import SampleSet
from qforge.data.sources import Request, find_members, open_sources, refuse_unused_bits, stated_format
from qforge.data.subsets import spread

T = TypeVar("T")


def open_evaluation(config: DataSettings, inputs: Sequence[TensorSpec]) -> SampleSet | None:
    if not config.eval.dataset:
        return None
    fed, streaming = fed_inputs(config, inputs), bool(config.quant.state_pairs)
    archive = open_dataset(config.eval.dataset, EVALUATION_SPLITS)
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
    photos = next((source.members for source in sources if isinstance(source.decoder, DecodedOnce)), ())
    annotations = None
    if photos and config.eval.task != "classification":
        annotations = _needed_by(
            config, "detection", lambda: find_annotations(archive, photos, config.eval.class_names)
        )
    listed = [place for place, name in enumerate(photos) if annotations and name in annotations.by_member]
    places, labels, folders = _chosen(config, names, listed), None, 0
    if not annotations:
        labelled = _needed_by(config, "classification", lambda: _labelled(config, archive, names))
        places, labels, folders = labelled or (places, None, 0)
    samples = SampleSet([source.at(places) for source in sources], fed, streaming=streaming, labels=labels)
    samples.class_folders = folders
    refuse_unused_bits(samples)
    if annotations and (geometries := samples.geometries()):
        members = [photos[place] for place in places]
        return samples.with_truth(ground_truth(annotations, members, geometries))
    return samples


def _needed_by(config: DataSettings, task: str, read: Callable[[], T]) -> T | None:
    """Bad labels stop only a build whose task may need them."""
    try:
        return read()
    except UserError as error:
        if config.eval.task in ("auto", task) or config.eval.task not in list(TaskName):
            raise
        events.warn(f"Going on without these labels. {error}")
        return None


def _labelled(
    config: DataSettings, archive: Archive, names: list[str]
) -> tuple[list[int], list[int], int] | None:
    labels = find_labels(archive, names, config.eval.class_names)
    if labels is None:
        return None
    listed = [place for place, name in enumerate(names) if labels.selects and name in labels.by_member]
    places = _chosen(config, names, listed)
    return places, labels.of([names[place] for place in places]), labels.folders


def _chosen(config: DataSettings, names: list[str], listed: list[int]) -> list[int]:
    """The indices of the samples to evaluate, taken from `listed` unless that is empty."""
    limit = size_limit(config.eval.size, "eval.size")
    places = listed or list(range(len(names)))
    if limit is None or config.quant.state_pairs or not config.calibration.spread:
        return places[:limit]
    return [places[index] for index in spread(first_folders([names[place] for place in places]), limit)]
