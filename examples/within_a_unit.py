"""A task of one's own. Use it with `plugins=[within_a_unit] eval.task=within_a_unit`."""

import qforge


@qforge.register_task("within_a_unit")
class WithinAUnit(qforge.Task):
    """Two models agree on a value of the output `y` if they differ by less than 1."""

    limits = qforge.Limits(aim=1, tolerated=2, ruinous=30)
    reads = ("y",)

    @classmethod
    def recognise(cls, evidence, told=False):
        return cls() if "y" in evidence.outputs else None

    def compare(self, exact, found):
        close = abs(exact["y"] - found["y"]) < 1
        return qforge.Tally(count=close.size, agreed=int(close.sum()), lost=int((~close).sum()))

    def describe(self, tally):
        return f"{tally.agreement:.1f}% of the values are within 1"
