"""The stored figures, and the table and plot made from them."""

import csv
from pathlib import Path

_COLUMNS = {
    "sqnr_db": ("SQNR, dB", ".2f"),
    "agreement": ("Agreement, %", ".1f"),
    "top1": ("Top-1, %", ".1f"),
    "threads": ("Threads", ".0f"),
    "seconds": ("Process, s", ".0f"),
    "core_seconds": ("Core, s", ".1f"),
    "peak_gb": ("Peak, GB", ".1f"),
}
_FIELDS = ["model", "method", *_COLUMNS, "float_top1"]
_PLOTTED = ("resnet18", "efficientnet_lite0")
_NOT_PLOTTED = ("activation_bits", "calibration.size", "init", "crops", "rotation")
_LABEL_RISES = {"lsq": 17, "qdrop": 27, "adaround": -14, "onnxruntime": -14}  # these have close neighbours

Results = dict[tuple[str, str], dict[str, float]]


def read(path: Path) -> Results:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {
            (row.pop("model"), row.pop("method")): {key: float(value) for key, value in row.items() if value}
            for row in csv.DictReader(file)
        }


def write(results: Results, path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, _FIELDS, lineterminator="\n")
        writer.writeheader()
        for (model, method), figures in results.items():
            writer.writerow(
                {"model": model, "method": method, **{k: round(v, 2) for k, v in figures.items()}}
            )


def table(results: Results) -> str:
    rows = [["Model (float top-1)", "Method", *(title for title, _ in _COLUMNS.values())]]
    rows.append(["---"] * 2 + ["---:"] * len(_COLUMNS))
    named = None
    for (model, method), figures in results.items():
        title = "" if model == named else f"{model} ({figures.get('float_top1', 'no labels')})"
        cells = [format(figures[key], form) if key in figures else "" for key, (_, form) in _COLUMNS.items()]
        rows.append([title, f"`{_short(method)}`", *cells])
        named = model
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4.2), layout="constrained")
    for axes, shown in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED, strict=True):
        labels = {}
        for (model, method), figures in results.items():
            other_setting = any(key in method for key in _NOT_PLOTTED)
            if model == shown and "seconds" in figures and not other_setting:
                point = figures["seconds"], figures["sqnr_db"]
                colour = "tab:orange" if method.startswith("peer=") else "tab:blue"
                fill = "none" if figures["threads"] == 1 else colour
                marker = "s" if "weight_bits=4" in method else "o"
                axes.scatter(*point, edgecolors=colour, facecolors=fill, marker=marker)
                labels[method.split()[0].partition("=")[2], marker] = point  # one for both targets
        for (name, _), point in labels.items():
            offset = (0, _LABEL_RISES.get(name, 7))
            axes.annotate(name, point, xytext=offset, textcoords="offset points", ha="center", size=8)
        axes.set(title=shown, xscale="log", xlabel="seconds, whole process", ylabel="logit SQNR, dB")
        axes.margins(0.12)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(alpha=0.3, which="both")
    figure.suptitle("Blue: qforge. Orange: peers. Circles: W8. Squares: W4. Hollow: one thread.", size=10)
    figure.savefig(path, dpi=110)


def _short(method: str) -> str:
    for long, short in (
        ("quant.weight_bits=4", "W4"),
        (" quant.activation_bits=4", "A4"),
        ("target=", ""),
        (" quant.", " "),
    ):
        method = method.replace(long, short)
    return method.removeprefix("quant=")
