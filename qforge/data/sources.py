"""From the datasets that a config names to each input's files, paired, with the decoder that reads them."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from qforge.config.inputs import TensorSettings
from qforge.config.schema import DataFormat, InputQuantConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.archive import Archive
from qforge.data.arrays import ArrayDecoder, holds_one_array
from qforge.data.decoded import DecodedOnce
from qforge.data.members import of_one_format, sample_files, without_companions
from qforge.data.pairing import files_by_input, paired
from qforge.data.preprocessing import image_channels, image_decoder
from qforge.data.samples import SampleSet, Source
from qforge.data.stacks import unstacked

_LARGEST_OF_14_BITS = 2**14 - 1


@dataclass(frozen=True)
class Request:
    """Where one input's data is."""

    spec: TensorSpec
    archive: Archive
    stated: DataFormat | None
    stated_elsewhere: bool = False
    """The format is that of the calibration data, from which evaluation data may well differ."""


@dataclass(frozen=True)
class Found:
    spec: TensorSpec
    archive: Archive
    data_format: DataFormat
    members: list[str]


def stated_format(entry: InputQuantConfig | None) -> DataFormat | None:
    """The format that the user chose. Image is the default, so it does not count as a choice."""
    return None if entry is None or entry.calibration_format is DataFormat.Image else entry.calibration_format


def find_members(config: TensorSettings, requests: Sequence[Request], splits: Sequence[str]) -> list[Found]:
    found = {}
    for archive in dict.fromkeys(request.archive for request in requests):
        sharing = [request for request in requests if request.archive is archive]
        files = sample_files(archive, splits)
        own = files_by_input(archive, files, [request.spec.name for request in sharing])
        common = [] if own else without_companions(archive, files)
        for request in sharing:
            spec = request.spec
            takes_images = image_channels(config, spec) is not None
            kind = of_one_format(
                archive, own[spec.name] if own else common, request.stated, takes_images=takes_images
            )
            if request.stated not in (None, kind[0]) and not request.stated_elsewhere:
                events.warn(
                    f"{archive.path} has no files for calibration_format {request.stated}; "
                    f"reading it as {kind[0]}."
                )
            found[spec.name] = Found(spec, archive, *kind)
    return [found[request.spec.name] for request in requests]


def open_sources(config: TensorSettings, found: Sequence[Found], *, one_for_all: bool) -> list[Source]:
    """`one_for_all` lets a lone image or array feed several inputs, as under Pulsar2's DEFAULT."""
    readers: dict[tuple[Archive, tuple[str, ...]], list[Found]] = {}
    for each in found:  # a member that holds several inputs is read once
        readers.setdefault((each.archive, tuple(each.members)), []).append(each)
    sources = []
    for (archive, members), group in readers.items():
        specs = [each.spec for each in group]
        if len(specs) > 1 and holds_one_array(members[0], *archive.read(members[:1])):
            _check_sharing(archive, members, specs, one_for_all)
        if group[0].data_format is DataFormat.Image:
            sources += [Source(archive, members, image_decoder(config, spec)) for spec in specs]
        else:
            source = Source(archive, members, ArrayDecoder(specs, one_for_all))
            sources.append(source if config.quant.state_pairs else unstacked(source, specs))
    return paired(sources, [each.spec.name for each in found])


def _check_sharing(archive: Archive, members: Sequence[str], specs: list[TensorSpec], allowed: bool) -> None:
    names = " and ".join(repr(spec.name) for spec in specs)
    namesakes = Counter(map(posixpath.basename, members))
    # As in s0/left.npy and s0/right.npy: the files are for different inputs, but for which?
    sorted_by_role = len(namesakes) == len(specs) < len(members) or (
        len(namesakes) < len(members) and set(namesakes.values()) == {len(specs)}
    )
    if not allowed or sorted_by_role or any(spec.dtype.kind != "f" for spec in specs):
        first, second = (spec.name for spec in specs[:2])
        raise UserError(
            f"{archive.describe(members[0])} would feed {len(specs)} inputs, {names}. Name each file or its "
            f"folder after its input, as in 0/{first}.npy and 0/{second}.npy, or save each sample as an "
            ".npz file with an array for each input."
        )
    events.warn(f"The inputs {names} get the same file of {archive.path}, as none is named after an input.")


def refuse_unused_bits(samples: SampleSet) -> None:
    """A sensor's 10 or 12 bits in a 16-bit file would be read as nearly black."""
    for source in samples.sources:
        peaks = source.decoder.peaks if isinstance(source.decoder, DecodedOnce) else {}
        if peaks and (peak := max(peaks.values())) <= _LARGEST_OF_14_BITS:
            raise UserError(
                f"The 16-bit images such as {source.archive.describe(next(iter(peaks)))} have no value above "
                f"{peak}, as if they held {max(peak.bit_length(), 8)}-bit data, and would be read as nearly "
                "black. Scale them to 8 or to all 16 bits, or give .npy arrays that are ready for the model."
            )
