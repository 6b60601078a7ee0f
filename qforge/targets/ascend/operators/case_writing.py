"""Writing a debug case, in the `params` form, beside its data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qforge.core.files import file_stems
from qforge.targets.ascend.operators.rendering import write_files
from qforge.targets.ascend.operators.vocabulary import snake_case


def write_case(
    folder: Path,
    op_type: str,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    kernel: str | None = None,
    blocks: int | None = None,
) -> Path:
    """`outputs` are the golden data; the kernel takes the inputs and then the outputs, in their order.

    The case names the kernel `snake_case(op_type)`, in a file of that name. `kernel` is that file's
    text; without it, the file is the user's to write. Paths are bare, so that the folder can move.
    """
    name = snake_case(op_type)
    files: dict[str, str | bytes] = {} if kernel is None else {f"{name}.cpp": kernel}
    params = []
    for side, prefix, arrays in (("input", "input", inputs), ("output", "golden", outputs)):
        stems = file_stems(arrays)
        for tensor, array in arrays.items():
            data_file = f"{prefix}_{stems[tensor]}.bin"
            files[data_file] = array.tobytes()
            entry = {"name": tensor, "dtype": array.dtype.name, "param_type": side, "shape": array.shape}
            params.append(entry | {"data_file": data_file})
    kernel_info: dict[str, Any] = {"kernel_source": f"{name}.cpp", "kernel_name": name, "kernel_includes": []}
    if blocks is not None:
        kernel_info["block_num"] = blocks
    case = {
        "op_type": op_type,
        "data_script": "",
        "gen_data": False,
        "params": params,
        "kernel_info": kernel_info,
    }
    write_files(folder, files | {"case.json": json.dumps(case, indent=4) + "\n"})
    return folder / "case.json"
