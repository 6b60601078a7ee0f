"""An executable as text. Names are quoted, so that none can pass for part of the listing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from qforge.runtime.executable import Executable, Variant, with_batch
from qforge.runtime.instructions import Instruction, Memory, Sync


def listing(executable: Executable, disassemble: bool) -> Iterator[str]:
    yield f"Scheduled for {executable.hardware!r}"
    for number, group in enumerate(executable.groups):
        yield f"\nShape group {number}"
        for side, ports in (("input ", group.program.inputs), ("output", group.program.outputs)):
            for port in ports:
                spec = with_batch(port.outer, group.largest_batch)
                where = " from the CPU" if port.tensor is None else ""
                yield f"  {side} {spec.name!r} {spec.dtype} {list(spec.shape)}{where}"
                yield f"         built in: {port.built_in}"
        for variant in group.variants:
            sizes, peak = variant.schedule.sizes, variant.schedule.peak_live_bytes
            yield f"\nShape group {number}, batch {variant.batch}: an estimated {variant.latency_ms:.3f} ms"
            yield f"  {len(variant.schedule.instructions):,} instructions"
            yield f"  {sizes[Memory.WEIGHTS]:,} bytes of constants"
            yield f"  {sizes[Memory.ARENA]:,} bytes of DDR arena, for {peak:,} live at once"
            yield f"  {sizes[Memory.CHIP]:,} bytes on the chip\n"
            yield from _memory_by_node(variant)
            if disassemble:
                yield ""
                yield from _disassembly(variant)


def _memory_by_node(variant: Variant) -> Iterator[str]:
    program, homes = variant.program, variant.schedule.homes
    work: dict[int, list[Instruction]] = defaultdict(list)
    for instruction in variant.schedule.work:
        work[instruction.op].append(instruction)
    positions: dict[str, list[int]] = defaultdict(list)
    for position in sorted(work):
        positions[program.ops[position].node].append(position)

    rows: list[Sequence[str]] = [
        ("Tiles", "Largest tile", "Constants", "DDR traffic", "Output", "Kept in", "Node")
    ]
    for node, own in positions.items():
        instructions = [each for position in own for each in work[position]]
        tiles = max(sum(each.origin is not None for each in work[position]) for position in own)
        largest = max(
            sum(r.nbytes for r in (*each.reads, each.write) if r.memory is Memory.CHIP)
            for each in instructions
        )
        constants = {
            name for position in own for name in program.ops[position].inputs
        } & program.constants.keys()
        home = homes.get(program.ops[own[-1]].output)
        counts = [
            tiles,
            largest,
            sum(homes[name].nbytes for name in constants),
            sum(each.ddr_bytes for each in instructions),
        ]
        output = (f"{home.nbytes:,}", str(home.memory)) if home else ("", "tiles")
        rows.append((*(f"{count:,}" for count in counts), *output, _node_name(node)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, node in rows:
        yield "  ".join(["", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)), node])


def _disassembly(variant: Variant) -> Iterator[str]:
    """Each instruction has the number by which syncs count it."""
    issued: Counter[str] = Counter()
    for each in variant.schedule.instructions:
        if isinstance(each, Sync):
            yield f"  {each.engine:<9}{'':>6}  sync {each.on} {each.finished}"
            continue
        issued[each.engine] += 1
        attributes = "".join(f" {key}={value}" for key, value in each.attributes.items())
        operands = f"{each.write} <- {', '.join(map(str, each.reads))}"
        node = _node_name(variant.program.ops[each.op].node)
        yield f"  {each.engine:<9}{issued[each.engine]:>6}  {each.kind} {operands}{attributes}  ; {node}"


def _node_name(node: str) -> str:
    return repr(node) if node else "(inputs and outputs)"
