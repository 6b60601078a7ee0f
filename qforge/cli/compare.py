"""`qforge compare`: a table, a CSV file and a Pareto plot of many builds."""

import sys
from pathlib import Path

from qforge.cli.flags import Parser
from qforge.core.errors import UserError
from qforge.core.files import replacing
from qforge.core.marks import is_unmarked, mark, refuse_replacing


def compare(arguments: list[str]) -> None:
    parser = Parser(
        "qforge compare", "Print a Markdown table of builds, and write compare.html, .csv and .md."
    )
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="DIR", help="A sweep, a build, or any folder above some.")
    add("--output_dir", type=Path, metavar="DIR", help="Where the files go. Default: the first DIR.")
    add("--figures", nargs="+", default=(), metavar="NAME", help="The columns, such as top1 or sqnr_db.")
    add("--x", metavar="NAME", help="Default: the first of latency_ms, weight_bytes and seconds that varies.")
    add("--y", metavar="NAME", help="Default: top1 or map where there are labels, else sqnr_db.")
    add("--minimize", action="store_true", help="Less of --y is better, although its name does not say so.")
    options = parser.parse(arguments)
    if options.minimize and not options.y:
        parser.error("--minimize needs --y")
    from qforge.report.comparison.formats import as_csv, as_markdown, as_page, printable
    from qforge.report.comparison.pareto import pareto_of
    from qforge.report.comparison.table import Table
    from qforge.report.comparison.trials import find_trials

    table = Table(find_trials(options.folders))
    figures, folder = table.chosen(options.figures), options.output_dir or options.folders[0]
    pareto = pareto_of(table, options.x, options.y, minimize=options.minimize)
    texts = {
        "compare.html": as_page(table, figures, pareto, folder),
        "compare.csv": as_csv(table),
        "compare.md": as_markdown(table, figures),
    }
    page = folder / "compare.html"
    is_copy = page.is_file() and is_unmarked(page) and b'download="compare.csv"' in page.read_bytes()
    refuse_replacing((folder / name for name in texts), unmarked_are_ours=is_copy)
    for name, text in texts.items():
        _write(text, folder / name)
    print(texts["compare.md"], end="", flush=True)
    for trial in table.trials:
        if trial.state != "finished":
            print(printable(f"{trial.folder} ({trial.state}): {trial.reason}"), file=sys.stderr)
    print(f"Wrote {folder / 'compare.html'}, and .csv and .md beside it.", file=sys.stderr)


def _write(text: str, path: Path) -> None:
    try:
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            mark(partial)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output_dir.") from error
