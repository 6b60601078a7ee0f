"""Fills the HTML templates. All that goes in is escaped."""

from functools import cache

import jinja2

from qforge.report import charts
from qforge.report.figures import counted, size, spelt


def render(template: str, **values: object) -> str:
    """A file name that is not valid Unicode gets question marks, so the page can always be saved."""
    return _environment().get_template(template).render(values).encode(errors="replace").decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qforge.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "Axis": charts.Axis,
        "line": charts.line,
        "bands": charts.bands,
        "bars": charts.bars,
    }
    environment.filters |= {"size": size, "spelt": spelt}
    environment.globals["counted"] = counted
    return environment
