"""Rewrites docs/reference/axera.md from the very data that the checks use."""

from collections import defaultdict

from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.limits import limits_of
from qforge.targets.axera.npus import MIB, NPUS
from qforge.targets.axera.rules import RULES
from scripts.pages import REFERENCE, named_lists, table

PAGE = REFERENCE / "axera.md"

_TEMPLATE = """\
# Axera's chips and their limits

<!-- Written by scripts/axera_manual.py. Change that script, not this page. -->

These are the facts that a build for Axera is checked against. They come from Axera's documents and from
published reports, and none was checked by running [Pulsar2](pulsar2.md).

## Chips

The [latency estimate](compiler.md#the-latency-estimate) uses these figures, and those marked * are assumed.
Rates are for one core. Half a core is one that is shared in time, with half the memory. Axera documents
the import of Q/DQ models only for {importers}.

{npus}

## Operators

Axera lists these ops for each chip. Its lists err both ways, so an op that is listed only for other chips
draws a warning, unless qforge can rewrite it. {borrowed}

{operators}

## Limits

A node that breaks a *firm* limit is [rewritten, moved to the CPU or
refused](operators.md#ops-that-a-chip-lacks). The other limits only warn.

{limits}

## Import rules

qforge checks each Q/DQ model against these rules before it hands the model to Pulsar2. Breaking a *hard* rule
ends the build with exit status 3. It only warns if you dictated the form, by importing a model, asking for an
FP32 layer or turning optimisation off. An *unproven* form is one that Axera's own exporters never write, but
that is not known to fail. The report names it in its next steps.

{rules}
"""
_FIGURES = {
    "memory_bytes": ("On chip, MiB", MIB),
    "bandwidth": ("DDR, GB/s", 1e9),
    "mac_rate": ("GMAC/s", 1e9),
    "vector_rate": ("Vector, G elements/s", 1e9),
}


def manual() -> str:
    borrowers = [chip for chip in CHIPS.values() if chip.borrowed_from]
    rules = [(f"`{rule.name}`", rule.text, "hard" if rule.fatal else "unproven") for rule in RULES]
    return _TEMPLATE.format(
        importers=", ".join(chip.name for chip in CHIPS.values() if chip.imports_qdq),
        npus=table(("Chip", "Cores", *(title for title, _ in _FIGURES.values()), "Basis"), _npus()),
        borrowed=" ".join(f"{chip.name} borrows the {chip.borrowed_from}'s list." for chip in borrowers),
        operators=named_lists(_operators().items()),
        limits=table(("Limit", "Operators", "Requirement", "Kind", "Chips"), _limits()),
        rules=table(("Rule", "Requirement", "Kind"), rules),
    )


def _npus() -> list[tuple[str, ...]]:
    return [
        (
            name,
            ", ".join(f"{mode}: {cores:g}" for mode, cores in npu.modes.items()),
            *(
                f"{getattr(npu, key) / unit:g}{' *' * (key in npu.assumed)}"
                for key, (_, unit) in _FIGURES.items()
            ),
            npu.basis,
        )
        for name, npu in NPUS.items()
    ]


def _operators() -> dict[str, list[str]]:
    by_chips = defaultdict(list)
    for op_type in sorted({op_type for chip in CHIPS.values() for op_type in chip.ops}):
        by_chips[_chip_list([chip.name for chip in CHIPS.values() if op_type in chip.ops])].append(op_type)
    return by_chips


def _limits() -> list[tuple[str, ...]]:
    chips_with = defaultdict(list)
    for chip in CHIPS.values():
        for limit in limits_of(chip):
            op_types = "see above" if limit.name == "listed-op" else ", ".join(limit.op_types) or "all"
            chips_with[f"`{limit.name}`", op_types, limit.text, "firm" if limit.fatal else "warns"].append(
                chip.name
            )
    return [(*row, _chip_list(chips)) for row, chips in chips_with.items()]


def _chip_list(names: list[str]) -> str:
    return "All" if len(names) == len(CHIPS) else ", ".join(names)


if __name__ == "__main__":
    PAGE.write_text(manual(), encoding="utf-8")
