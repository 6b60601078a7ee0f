"""The files in `quant/debug/`: each node's types, and Pulsar2's precision table and graph."""

import re
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from rich.cells import cell_len

from qforge.analysis.layers import LayerError
from qforge.analysis.node_types import node_types, written_type
from qforge.core.files import write_text
from qforge.core.graph import name_of, shape_of
from qforge.core.operands import is_float
from qforge.core.plan import QuantPlan
from qforge.frontend import original_names

_GRADES = {"good": (0.999, "#c8e6c9"), "fair": (0.98, "#fff3b0"), "poor": (-2.0, "#ffb3b3")}
"""The least cosine of each grade, and its colour."""


def write_node_types(graph: ir.Graph, plan: QuantPlan, folder: Path) -> None:
    header = ("Operator", "Type", "Runs on", "Inputs", "Weights", "Outputs", "Made from")
    rows = [
        (
            name_of(node),
            node.op_type,
            *types.values(),
            ", ".join(n for n in original_names(node) if n != node.name),
        )
        for node, types in node_types(graph, plan).items()
    ]
    _write(folder / "node_types.txt", text_table(header, rows))


def write_precision_analysis(errors: Sequence[LayerError], plan: QuantPlan, title: str, folder: Path) -> None:
    # As in Pulsar2.
    header = ("Operator", "Type", "Output Tensor", "Shape", "DType", "QDType", "Cosin", "MSE")
    rows = [
        (
            name_of(error.layer.node),
            "+".join(node.op_type for node in error.layer.nodes),
            name_of(error.output),
            str(shape_of(error.output)),
            "FP32" if is_float(error.output) else str(error.output.dtype),
            written_type(error.output, plan),
            f"{error.similarity.cosine:.5f}",
            f"{error.similarity.mse:.5f}",
        )
        for error in errors
    ]
    _write(
        folder / "precision_analysis_table.txt",
        [f"Quant Precision Table [{title}]", *text_table(header, rows)],
    )
    _write(folder / "precision_analysis.mmd", _mermaid(errors))


def _mermaid(errors: Sequence[LayerError]) -> list[str]:
    ids = {name_of(error.output): f"n{number}" for number, error in enumerate(errors)}
    lines = ["graph TD"]
    for error in errors:
        node, cosine, this = error.layer.node, error.similarity.cosine, ids[name_of(error.output)]
        grade = next(grade for grade, (least, _) in _GRADES.items() if cosine >= least)
        label = "<br/>".join([_mermaid_text(name_of(node)), _mermaid_text(node.op_type), f"{cosine:.5f}"])
        lines.append(f'  {this}["{label}"]:::{grade}')
        lines += [f"  {ids[name]} --> {this}" for name in dict.fromkeys(error.layer.inputs) if name in ids]
    return lines + [f"  classDef {grade} fill:{colour},color:#000" for grade, (_, colour) in _GRADES.items()]


def _mermaid_text(text: str) -> str:
    return re.sub(r"[^\w ./-]", lambda match: f"#{ord(match[0])};", text)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Laid out here, as rich takes seconds over a transformer's thousands of rows."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "│ "
        + " │ ".join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        + " │"
        for row in cells
    ]
    return [lines[0], "├─" + "─┼─".join("─" * width for width in widths) + "─┤", *lines[1:]]


def _write(path: Path, lines: list[str]) -> None:
    write_text(path, "\n".join(lines) + "\n")
