"""Fills the HTML templates. All that goes in is escaped."""

from pathlib import Path

from qforge.core.messages import counted
from qforge.core.templates import templates_in
from qforge.report.charts import Axis, bands, bars, line
from qforge.report.figures import size, spelt

_ENVIRONMENT = templates_in(Path(__file__).with_name("templates"), autoescape=True, size=size, spelt=spelt)
_ENVIRONMENT.globals.update(Axis=Axis, line=line, bands=bands, bars=bars, counted=counted)


def render(template: str, **values: object) -> str:
    """A file name that is not valid Unicode gets question marks, so the page can always be saved."""
    return _ENVIRONMENT.get_template(template).render(values).encode(errors="replace").decode()
