"""What the config asks of the scheduler, with its tensor names and patterns resolved to nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qforge.config.schema import ScheduleStrategy


@dataclass(frozen=True)
class Section:
    """A part of the model with settings of its own. Tensors pass between sections through DDR."""

    number: int = 0
    fusions: tuple[ScheduleStrategy, ...] = ()
    """The ways in which layers may be fused to keep a tensor on the chip that is too large for it."""
    bandwidth_limit: float = 0.0
    """In bytes a second; 0 for none."""
    compress: bool = False


@dataclass(frozen=True)
class Bundle:
    """Nodes that are to be fused, whatever that costs."""

    number: int
    strategy: ScheduleStrategy


@dataclass(frozen=True)
class Directives:
    main: Section = Section()
    sections: Mapping[str, Section] = field(default_factory=dict)
    """By node name, as `bundles` is."""
    bundles: Mapping[str, Bundle] = field(default_factory=dict)

    def section_of(self, node: str) -> Section:
        return self.sections.get(node, self.main)
