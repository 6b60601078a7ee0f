"""The held-out samples of `eval.dataset`, prepared as the calibration samples are."""

from collections.abc import Sequence

from qforge.config.inputs import input_config
from qforge.config.schema import BuildConfig, DataFormat
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.archive import open_archive
from qforge.data.arrays import ArrayDecoder
from qforge.data.labels import find_labels
from qforge.data.members import fed_inputs, find_samples, first_folders, size_limit
from qforge.data.preprocessing import image_decoder
from qforge.data.samples import Decoder, SampleSet, Source


def open_evaluation(config: BuildConfig, inputs: Sequence[TensorSpec]) -> SampleSet | None:
    if not config.eval.dataset:
        return None
    fed = fed_inputs(config, inputs)
    limit = size_limit(config.eval.size, "eval.size")
    archive = open_archive(config.eval.dataset)
    entry = input_config(config, fed[0].name)
    preferred = DataFormat.Image if entry is None else entry.calibration_format
    if len(fed) > 1:
        preferred = DataFormat.Numpy
    data_format, members = find_samples(archive, preferred)
    if len(fed) > 1 and data_format is not DataFormat.Numpy:
        raise UserError(
            f"eval.dataset: the model has {len(fed)} inputs, so {archive.path} must hold .npz files "
            "with an array for each."
        )
    decoder: Decoder = image_decoder(config, fed[0]) if data_format is DataFormat.Image else ArrayDecoder(fed)
    chosen = members if limit is None else _spread(members, limit)
    return SampleSet(
        [Source(archive, chosen, decoder)],
        fed,
        streaming=bool(config.quant.state_pairs),
        labels=find_labels(archive, members, chosen),
    )


def _spread(members: list[str], count: int) -> list[str]:
    """The first members of each class folder in turn, so that no class outweighs another."""
    rounds: list[list[str]] = []
    taken: dict[str, int] = {}
    for name, folder in zip(members, first_folders(members), strict=True):
        turn = taken[folder] = taken.get(folder, -1) + 1
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(name)
    chosen: list[str] = []
    for names in rounds:
        wanted = min(len(names), count - len(chosen))
        chosen += [names[index * len(names) // wanted] for index in range(wanted)]
    return sorted(chosen)
