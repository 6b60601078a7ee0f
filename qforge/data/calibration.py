"""The calibration samples that `quant.input_configs` describes."""

import posixpath
from collections.abc import Sequence
from functools import cache

from qforge.config.inputs import DataSettings, input_config, require_tensors
from qforge.config.schema import DataFormat, InputQuantConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.datasets import open_dataset
from qforge.data.decoded import DecodedOnce
from qforge.data.members import CALIBRATION_SPLITS, fed_inputs, relative_names, size_limit
from qforge.data.preprocessing import changes_values
from qforge.data.samples import SampleSet, Source
from qforge.data.sources import Request, find_members, open_sources, refuse_unused_bits, stated_format
from qforge.data.subsets import draw, spread


def open_calibration(config: DataSettings, inputs: Sequence[TensorSpec]) -> SampleSet:
    sources, taken = _sources_and_choice(config, inputs)
    samples = _samples_at(taken, sources, config, inputs)
    refuse_unused_bits(samples)
    summaries = dict.fromkeys(_summary(source, len(sources[0].members)) for source in samples.sources)
    events.note(f"Calibration data: {'; '.join(summaries)}.")
    return samples


def open_spare(config: DataSettings, inputs: Sequence[TensorSpec], most: int) -> SampleSet | None:
    """Up to `most` members of the calibration data that `open_calibration` leaves, if it leaves any."""

    with events.muted():  # `open_calibration` has given these notes already
        sources, taken = _sources_and_choice(config, inputs)
    names = sources[0].members
    left = sorted(set(range(len(names))) - set(taken))
    if config.quant.state_pairs:
        places = ([place for place in left if place > taken[-1]] or left)[:most]
    else:
        places = [left[index] for index in spread([posixpath.dirname(names[place]) for place in left], most)]
    return _samples_at(places, sources, config, inputs) if places else None


def gets_images(config: DataSettings, inputs: Sequence[TensorSpec], name: str) -> bool:
    """Whether the input `name` is given image files, by its calibration data or else by `eval.dataset`."""
    entries = {spec.name: input_config(config, spec.name) for spec in inputs}
    places = {
        key: (entry and entry.calibration_dataset) or config.eval.dataset for key, entry in entries.items()
    }
    if not places[name]:
        return False
    try:
        with events.muted():
            archive = open_dataset(places[name], CALIBRATION_SPLITS)
            requests = [
                Request(spec, archive, config.calibration.format or stated_format(entries[spec.name]))
                for spec in fed_inputs(config, inputs)
                if places[spec.name] == places[name]
            ]
            found = find_members(config, requests, CALIBRATION_SPLITS)
    except UserError:  # it is raised again if the data is needed
        return False
    return any(each.spec.name == name and each.data_format is DataFormat.Image for each in found)


def _samples_at(
    places: list[int], sources: list[Source], config: DataSettings, inputs: Sequence[TensorSpec]
) -> SampleSet:
    chosen = [source.at(places) for source in sources]
    return SampleSet(chosen, fed_inputs(config, inputs), streaming=bool(config.quant.state_pairs))


def _sources_and_choice(config: DataSettings, inputs: Sequence[TensorSpec]) -> tuple[list[Source], list[int]]:
    """All of the data, and the places of the members to calibrate on."""
    require_tensors(
        "quant.input_configs", config.quant.input_configs, "input", [spec.name for spec in inputs]
    )
    fed = fed_inputs(config, inputs)
    entries = [_entry(config, spec.name) for spec in fed]
    limits = {size_limit(entry.calibration_size, "calibration_size") for entry in entries}
    limit = min((size for size in limits if size is not None), default=None)
    if len(limits) > 1:
        events.warn(f"The inputs have different values of calibration_size; using the smallest, {limit}.")

    open_once = cache(lambda location: open_dataset(location, CALIBRATION_SPLITS))
    requests = [
        Request(spec, open_once(entry.calibration_dataset), config.calibration.format or stated_format(entry))
        for spec, entry in zip(fed, entries, strict=True)
    ]
    found = find_members(config, requests, CALIBRATION_SPLITS)
    for entry, each in zip(entries, found, strict=True):
        _warn_of_unused_settings(entry, each.data_format)
    sources = open_sources(config, found, one_for_all=True)

    names, streaming = sources[0].members, bool(config.quant.state_pairs)
    if config.calibration.shuffle:
        return sources, draw(relative_names(names), limit, config.seed, streaming=streaming)
    if limit is None or streaming or not config.calibration.spread:
        return sources, list(range(len(names))[:limit])
    return sources, spread([posixpath.dirname(name) for name in names], limit)


def _summary(source: Source, total: int) -> str:
    """What was taken from one dataset, and how it was prepared."""
    count = f"{len(source.members):,} of {total:,}" if len(source.members) < total else f"all {total:,}"
    if not isinstance(source.decoder, DecodedOnce):
        return f"{count} arrays in {source.archive.path}, used as they are"
    images = source.decoder.images
    order = {1: "grey", 3: "BGR" if images.bgr else "RGB", 4: "BGRA" if images.bgr else "RGBA"}[
        len(images.mean)
    ]
    mean, std = (",".join(f"{value:g}" for value in values) for values in (images.mean, images.std))
    scaled = f"with mean [{mean}], std [{std}] and fit={images.fit.kind}"
    return f"{count} images in {source.archive.path}, as {order} {scaled}"


def _entry(config: DataSettings, name: str) -> InputQuantConfig:
    entry = input_config(config, name)
    if entry is None or not entry.calibration_dataset:
        raise UserError(
            f"The input {name!r} has no calibration data. Set calibration.dataset=PATH, "
            "or calibration_dataset in quant.input_configs."
        )
    return entry


def _warn_of_unused_settings(entry: InputQuantConfig, found: DataFormat) -> None:
    if found is not DataFormat.Image and changes_values(entry.calibration_mean, entry.calibration_std):
        events.warn(
            f"calibration_mean and calibration_std are not applied to the {found} data of "
            f"{entry.tensor_name!r}, which must be normalised already. They still apply at run time."
        )
