"""Plans, compiled programs and the folders that `qforge run` reads. Checksums are made to match."""

import hashlib
import json
import math
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import safetensors.numpy

from qforge.quant.plan_file import load_plan
from qforge.runtime.bin_files import run_files
from qforge.runtime.listing import listing
from qforge.runtime.program_file import load_executable
from qforge.runtime.session import InferenceSession
from scripts.fuzz.mutations import as_bytes, change_bytes, change_data, change_text
from scripts.fuzz.trial import Read, Subject

STORED = Path(__file__).parents[2] / "tests/public/stored"
_BEFORE_CHECKSUM, _BEFORE_ARCHIVE = 16, 48
_LARGEST_FEED = 1 << 20


def stored_program() -> tuple[Any, dict[str, np.ndarray]]:
    """Its structure, and its other arrays."""
    arrays = safetensors.numpy.load((STORED / "compiled.qfx").read_bytes()[_BEFORE_ARCHIVE:])
    return json.loads(arrays.pop("structure").tobytes()), dict(sorted(arrays.items()))


def program_file(structure: Any, arrays: dict[str, np.ndarray]) -> bytes:
    text = np.frombuffer(json.dumps(structure).encode(), np.uint8)
    return _sealed(safetensors.numpy.save(arrays | {"structure": text}))


def stored_plan() -> tuple[Any, dict[str, np.ndarray]]:
    """Its header, and its arrays."""
    with safetensors.safe_open(STORED / "quant/plan.safetensors", "np") as file:
        names = sorted(file.keys())
        return json.loads(file.metadata()["qforge.plan"]), {name: file.get_tensor(name) for name in names}


def plan_file(header: Any, arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save(arrays, {"qforge.plan": json.dumps(header)})


def use_program(content: bytes) -> None:
    list(listing(load_executable(content), disassemble=True))
    session = InferenceSession(content)
    specs = session.get_inputs()
    if all(math.prod(filter(None, spec.shape)) <= _LARGEST_FEED for spec in specs):
        session.run(None, {spec.name: np.ones(spec.shape, spec.dtype) for spec in specs})


def use_plan(path: Path) -> None:
    plan = load_plan(path)
    for grid in filter(None, [*map(plan.tensor_grid, plan.tensors), *map(plan.edge_grid, plan.edges)]):
        assert np.isfinite(grid.dequantize(grid.quantize(np.ones(2)))).all()
    for layer in plan.weights.values():
        assert layer.dequantize().shape == layer.codes.shape
        layer.bias_codes(1.0)
    sorted([*plan.half_tensors, *plan.datapath.per_tensor_ops, str(plan.datapath.snaps)])


def _sealed(archive: bytes) -> bytes:
    return (
        (STORED / "compiled.qfx").read_bytes()[:_BEFORE_CHECKSUM] + hashlib.sha256(archive).digest() + archive
    )


def _change_array(arrays: dict[str, np.ndarray], random: Random) -> None:
    name = random.choice(list(arrays))
    array = arrays.pop(name)
    noise = np.frombuffer(random.randbytes(array.nbytes), array.dtype).reshape(array.shape)
    retyped = array.astype(random.choice(["float64", "int64", "bool"]))
    if random.random() < 0.9:
        arrays[name] = random.choice([noise, retyped, array[1:], array[:0], array[None], array * 0])


def _program(random: Random, folder: Path) -> Read:
    structure, arrays = stored_program()
    match random.randrange(10):
        case 0:
            archive = program_file(structure, arrays)[_BEFORE_ARCHIVE:]
            return partial(use_program, _sealed(change_bytes(archive[:999], random) + archive[999:]))
        case 1:
            _change_array(arrays, random)
        case _:
            change_data(structure, random)
    return partial(use_program, program_file(structure, arrays))


def _instructions(random: Random, folder: Path) -> Read:
    structure, arrays = stored_program()
    variants = structure["groups"][0]["variants"]
    instructions = variants[-1]["schedule"]["instructions"]
    windowed = [each[4] for each in instructions if each[1] in ("conv", "pool")]
    change_data(random.choice([instructions, instructions, windowed]), random)
    return partial(use_program, program_file(structure, arrays))


def _plan(random: Random, folder: Path) -> Read:
    header, arrays = stored_plan()
    way = random.randrange(5)
    if way == 1:
        _change_array(arrays, random)
    content = plan_file(change_data(header, random) if way > 1 else header, arrays)
    (folder / "plan").write_bytes(content if way else change_bytes(content, random))
    return partial(use_plan, folder / "plan")


def _bin_folder(random: Random, folder: Path) -> Read:
    for name in ("a", "b/c"):
        (folder / "in" / name).mkdir(parents=True)
        path = folder / "in" / name / "image.bin"
        match random.randrange(12):
            case 0:
                path.mkdir()
            case 1:
                path.symlink_to(path)
            case 2:
                path.write_bytes(random.randbytes(random.choice([0, 192, 385])))
            case _:
                path.write_bytes(random.randbytes(384))
    lines = random.choice(["a\r\nb\\c\n", change_text("a\r\nb\\c\n", random)])
    (folder / "list.txt").write_bytes(as_bytes(lines))
    return partial(
        run_files,
        model=STORED / "compiled.qfx",
        input_dir=folder / "in",
        output_dir=folder / "out",
        list_file=folder / "list.txt",
        batch_size=random.choice([None, None, None, 1, 2**40]),
    )


SUBJECTS: dict[str, Subject] = {
    "plan": _plan,
    "qfx": _program,
    "instructions": _instructions,
    "bin": _bin_folder,
}
