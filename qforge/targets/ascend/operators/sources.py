"""Finding the code that a debug case runs."""

import re
from dataclasses import dataclass
from pathlib import Path

from qforge.core.errors import UserError
from qforge.targets.ascend.operators.case import MAX_BLOCKS, Case
from qforge.targets.ascend.operators.case_data import find
from qforge.targets.ascend.operators.json_file import read_operator_file
from qforge.targets.ascend.operators.vocabulary import snake_case

_BLOCK_COUNT = re.compile(
    rb"^[ \t\w#]*\b(?:USED?_CORE_NUM|CORE_NUM|BLOCK_DIM|BLOCK_NUM|NUM_BLOCKS)"
    rb"[ \t=]+([1-9]\d{0,4})[uU]?[ \t]*(?:;|//|\r?$)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Sources:
    kernels: tuple[Path, ...]
    includes: tuple[Path, ...]
    host: Path | None
    """The file with the tiling function, for a case in the fixed-order form."""

    def stated_blocks(self) -> int | None:
        """The vendor's cases do not hold the number of blocks, but its kernels name it in a constant."""
        found = _BLOCK_COUNT.search(b"\n".join(map(read_operator_file, self.kernels)))
        return min(int(found[1]), MAX_BLOCKS) if found else None


def find_sources(case: Case, project: Path | None) -> Sources:
    folders = [*([project] if project else []), case.path.parent, Path()]
    where, stem = f"{case.path}: kernel_info", snake_case(case.op_type)
    kernels = [find(source, folders, where) for source in case.kernel_sources]
    if not kernels:
        roots = [project] if project else [case.path.parent, case.path.resolve().parent.parent, Path()]
        places = [root / name for root in roots for name in (f"op_kernel/{stem}.cpp", f"{stem}.cpp")]
        kernels = [place.resolve() for place in places if place.is_file()][:1]
    if not kernels:
        raise UserError(
            f"{case.path} names no kernel, and op_kernel/{stem}.cpp was not found. "
            "Give kernel_info.kernel_source, or --project with the operator project's folder."
        )
    host = kernels[0].parent.parent / "op_host" / f"{stem}.cpp"
    for path in kernels:
        if not path.is_file():
            raise UserError(f"{where}: {path} is not a file.")
        if re.search('["\n\r]', str(path)):
            raise UserError(f"{where}: C++ cannot include {str(path)!r}, for the quote or line break in it.")
    return Sources(
        tuple(kernels),
        tuple(find(folder, folders, where) for folder in case.kernel_includes),
        host if case.fixed_order and host.is_file() else None,
    )
