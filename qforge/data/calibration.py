"""The calibration samples that `quant.input_configs` describes."""

import posixpath
from collections.abc import Sequence
from contextvars import Context
from dataclasses import replace
from functools import cache

from qforge.config.inputs import input_config
from qforge.config.schema import DEFAULT, BuildConfig, DataFormat, InputQuantConfig
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.core.files import file_stems
from qforge.core.graph import TensorSpec
from qforge.data.archive import Archive, open_archive
from qforge.data.arrays import ArrayDecoder
from qforge.data.members import fed_inputs, find_samples, first_folders, relative_names, size_limit
from qforge.data.preprocessing import changes_values, image_decoder
from qforge.data.samples import SampleSet, Source
from qforge.data.subsets import draw, spread


def open_calibration(config: BuildConfig, inputs: Sequence[TensorSpec]) -> SampleSet:
    sources, taken = _sources_and_choice(config, inputs)
    return _samples_at(taken, sources, config, inputs)


def open_spare(config: BuildConfig, inputs: Sequence[TensorSpec], most: int) -> SampleSet | None:
    """Up to `most` members of the calibration data that `open_calibration` leaves, if it leaves any."""

    def listed_again() -> tuple[list[Source], list[int]]:
        with events.listening(events.Sink()):
            return _sources_and_choice(config, inputs)

    sources, taken = Context().run(listed_again)  # out of earshot: `open_calibration` has said it all
    names = sources[0].members
    left = sorted(set(range(len(names))) - set(taken))
    if config.quant.state_pairs:
        places = ([place for place in left if place > taken[-1]] or left)[:most]
    else:
        places = [left[index] for index in spread([posixpath.dirname(names[place]) for place in left], most)]
    return _samples_at(places, sources, config, inputs) if places else None


def _samples_at(
    places: list[int], sources: list[Source], config: BuildConfig, inputs: Sequence[TensorSpec]
) -> SampleSet:
    chosen = [source.at(places) for source in sources]
    return SampleSet(chosen, fed_inputs(config, inputs), streaming=bool(config.quant.state_pairs))


def _sources_and_choice(config: BuildConfig, inputs: Sequence[TensorSpec]) -> tuple[list[Source], list[int]]:
    """All of the data, and the places of the members to calibrate on."""
    _check_tensor_names(config, [spec.name for spec in inputs])
    fed = fed_inputs(config, inputs)
    entries = [_entry(config, spec.name) for spec in fed]
    limits = {size_limit(entry.calibration_size, "calibration_size") for entry in entries}
    limit = min((size for size in limits if size is not None), default=None)
    if len(limits) > 1:
        events.warn(f"The inputs have different values of calibration_size; using the smallest, {limit}.")

    open_once = cache(open_archive)
    sources: list[Source] = []
    array_inputs: dict[tuple[Archive, tuple[str, ...]], list[TensorSpec]] = {}
    for spec, entry in zip(fed, entries, strict=True):
        archive = open_once(entry.calibration_dataset)
        data_format, members = find_samples(archive, entry.calibration_format)
        members = _own_members(members, spec, fed)
        _warn_of_unused_settings(entry, data_format)
        if data_format is DataFormat.Image:
            sources.append(Source(archive, members, image_decoder(config, spec)))
        else:  # a member that holds several inputs is read once
            array_inputs.setdefault((archive, tuple(members)), []).append(spec)
    sources += [
        Source(*place, ArrayDecoder(specs, one_for_all=True)) for place, specs in array_inputs.items()
    ]

    sources, streaming = _paired(sources), bool(config.quant.state_pairs)
    names = sources[0].members
    places = list(range(len(names))[:limit])
    if config.calibration.shuffle:
        places = draw(relative_names(names), limit, config.seed, streaming=streaming)
    return sources, places


def _check_tensor_names(config: BuildConfig, names: list[str]) -> None:
    for index, entry in enumerate(config.quant.input_configs):
        if entry.tensor_name not in (DEFAULT, *names):
            raise UserError(
                f"quant.input_configs[{index}].tensor_name: the model has no input {entry.tensor_name!r}."
                + (did_you_mean(entry.tensor_name, names) or f" Its inputs are {names}.")
            )


def _entry(config: BuildConfig, name: str) -> InputQuantConfig:
    entry = input_config(config, name)
    if entry is None or not entry.calibration_dataset:
        raise UserError(
            f"The input {name!r} has no calibration data. Set calibration.dataset=PATH, "
            "or calibration_dataset in quant.input_configs."
        )
    return entry


def _own_members(members: list[str], spec: TensorSpec, inputs: Sequence[TensorSpec]) -> list[str]:
    """Inputs that share an archive may each have a folder in it, under their name."""
    stems = file_stems(each.name for each in inputs)
    folders = first_folders(members)
    if len(inputs) == 1 or not set(folders) <= set(stems.values()):
        return members
    own = [name for name, folder in zip(members, folders, strict=True) if folder == stems[spec.name]]
    return own or members


def _warn_of_unused_settings(entry: InputQuantConfig, found: DataFormat) -> None:
    if found is not entry.calibration_format:
        events.warn(
            f"{entry.calibration_dataset} has no files for calibration_format {entry.calibration_format}; "
            f"reading it as {found}."
        )
    if found is not DataFormat.Image and changes_values(entry.calibration_mean, entry.calibration_std):
        events.warn(
            f"calibration_mean and calibration_std are not applied to the {found} data of "
            f"{entry.tensor_name!r}, which must be normalised already. They still apply at run time."
        )


def _paired(sources: list[Source]) -> list[Source]:
    """The same sources, with the members that make up one sample at the same place in each."""
    if all(source.members == sources[0].members for source in sources):
        return sources
    tables = [_by_sample_name(source) for source in sources]
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    counts = {len(table) for table in tables}
    paths = " and ".join(dict.fromkeys(str(source.archive.path) for source in sources))
    if not shared:
        if len(counts) > 1:
            raise UserError(f"Cannot pair the files of {paths}: they share no name, and differ in number.")
        events.warn(f"The files of {paths} share no name, so they are paired in name order.")
        return sources
    if len(shared) < max(counts):
        lone = next(key for table in tables for key in table if not all(key in other for other in tables))
        events.warn(
            f"Using the {len(shared)} samples that are in each of {paths}; {lone!r}, for one, is not."
        )
    return [
        replace(source, members=[table[key] for key in shared])
        for source, table in zip(sources, tables, strict=True)
    ]


def _by_sample_name(source: Source) -> dict[str, str]:
    """`rgb/7.jpg` in one archive goes with `depth/7.npy` in another."""
    table: dict[str, str] = {}
    for name, relative in zip(source.members, relative_names(source.members), strict=True):
        twin = table.setdefault(posixpath.splitext(relative)[0], name)
        if twin != name:
            raise UserError(f"Cannot pair by name: {twin} and {source.archive.describe(name)} share theirs.")
    return table
