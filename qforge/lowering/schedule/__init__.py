"""From the integer graph to instructions for one NPU. docs/reference/backend.md explains the steps."""

from qforge.lowering.schedule.scheduler import schedule

__all__ = ["schedule"]
