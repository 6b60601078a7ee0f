"""The ways in which detectors lay out their boxes, told apart by their shapes and values.

A module holds one family. A "place" is where a detector looks: a cell of a feature map, an anchor or a query.
"""

from qforge.tasks.layouts.heads import raw_heads
from qforge.tasks.layouts.layout import Layout
from qforge.tasks.layouts.listed import listed_boxes
from qforge.tasks.layouts.paired import before_nms, boxes_beside_scores
from qforge.tasks.layouts.table import one_table
from qforge.tasks.task import Evidence

_FINDERS = (listed_boxes, raw_heads, boxes_beside_scores, one_table, before_nms)
"""Tried in this order, with the least likely to be a false match first."""


def find_layout(evidence: Evidence) -> Layout | None:
    if (size := evidence.image_size) is None:
        return None
    return next((layout for find in _FINDERS for layout in find(evidence, size)), None)
