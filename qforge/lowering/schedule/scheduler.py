"""The scheduler's steps, in order: group, place, fuse, tile, emit."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from qforge.config.schema import ScheduleStrategy
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.messages import abridged
from qforge.lowering.hardware import Hardware
from qforge.lowering.schedule.directives import Directives
from qforge.lowering.schedule.emitter import Emitter
from qforge.lowering.schedule.groups import Dataflow, Group, form_groups, split
from qforge.lowering.schedule.placement import aligned, place_in_arena, place_on_chip
from qforge.lowering.schedule.tiling import MOST_TILES, Buffering, Tiler, Tiling
from qforge.runtime.instructions import Memory, Region, Schedule
from qforge.runtime.program import Program


def schedule(program: Program, hardware: Hardware, directives: Directives | None = None) -> Schedule:
    """Instructions that compute the program's outputs from its inputs, bit for bit."""
    directives = directives or Directives()
    flow = Dataflow(program)
    groups = _layers_and_bundles(flow, directives)
    chip = _Chip(flow, groups, hardware, directives)
    if (fused := _fuse_spilled(flow, groups, chip, directives)) != groups:
        groups, chip = fused, _Chip(flow, fused, hardware, directives)
    tilings = [tiling for group in groups for tiling in chip.tile_somehow(group)]
    _warn_of_fallbacks(flow, tilings, hardware)

    in_arena, arena_bytes, peak = place_in_arena(flow, [tiling.group for tiling in tilings], chip.residents)
    in_weights, weight_bytes = _place_constants(flow)
    homes = {
        name: Region.dense(memory, address, program.tensors[name].shape, program.tensors[name].dtype)
        for memory, addresses in (
            (Memory.CHIP, chip.residents),
            (Memory.ARENA, in_arena),
            (Memory.WEIGHTS, in_weights),
        )
        for name, address in addresses.items()
    }
    for name in program.ends:  # an output may be a view, or have no elements
        memory, address, *_ = homes.get(flow.source[name], (Memory.ARENA, 0))
        homes[name] = Region.dense(memory, address, program.tensors[name].shape, program.tensors[name].dtype)

    emitter = Emitter(flow, homes, chip.floor, hardware, directives)
    for tiling in tilings:
        emitter.add(tiling)
    sizes = {Memory.CHIP: emitter.top, Memory.ARENA: arena_bytes, Memory.WEIGHTS: weight_bytes}
    return Schedule(emitter.stream.finish(hardware), homes, sizes, peak)


class _Chip:
    """The on-chip memory, shared out between the tensors that stay in it and the tiles."""

    def __init__(
        self, flow: Dataflow, groups: list[Group], hardware: Hardware, directives: Directives
    ) -> None:
        self.residents, self.floor = place_on_chip(flow, groups, directives, hardware.memory_bytes)
        self._flow, self._hardware, self._directives = flow, hardware, directives
        self._room = hardware.memory_bytes - self.floor

    def tile(self, group: Group) -> Tiling | None:
        """Tiles the group in half the room if it can, to leave the other half for the next group's loads."""
        return (
            self._tile(group, Buffering.PIPELINED, self._room // 2)
            or self._tile(group, Buffering.PIPELINED, self._room)
            or self._tile(group, Buffering.SINGLE, self._room)
        )

    def tile_somehow(self, group: Group) -> Iterator[Tiling]:
        if tiling := self.tile(group):
            yield tiling
        elif len(parts := split(self._flow, group)) > 1:
            for part in parts:
                yield from self.tile_somehow(part)
        elif tiling := self.tile(parts[0]) or self._tile(parts[0], Buffering.IN_PLACE, self._room):
            yield tiling
        else:
            raise UserError(
                f"Node {self._flow.node_of(group)!r} does not fit {self._hardware.name}: its sums need "
                f"more than {MOST_TILES} tiles of the {self._room} bytes that are free on the chip."
            )

    def _tile(self, group: Group, buffering: Buffering, room: int) -> Tiling | None:
        hardware = self._hardware
        if limit := self._directives.section_of(self._flow.node_of(group)).bandwidth_limit:
            hardware = replace(hardware, bandwidth=min(limit, hardware.bandwidth))
        return Tiler(self._flow, group, self.residents, hardware, buffering).tile(room)


def _layers_and_bundles(flow: Dataflow, directives: Directives) -> list[Group]:
    def label(position: int) -> Hashable:
        node = flow.program.ops[position].node
        return directives.bundles.get(node, node), directives.section_of(node)

    groups = form_groups(flow, flow.positions, label)
    bundles = [directives.bundles.get(flow.program.ops[group.ops[-1]].node) for group in groups]
    return [replace(g, strategy=b.strategy) if b else g for g, b in zip(groups, bundles, strict=True)]


def _fuse_spilled(flow: Dataflow, groups: list[Group], chip: _Chip, directives: Directives) -> list[Group]:
    """Joins a group to its only reader where their tensor would go through DDR and that saves time."""
    by_result: dict[str, Group] = {}
    for group in groups:
        section = directives.section_of(flow.node_of(group))
        for name in reversed(flow.operands_of(group)) if section.fusions else ():
            if name in chip.residents or name in flow.held_whole or name not in by_result:
                continue
            producer = by_result[name]
            shared = not flow.readers[name] <= set(group.ops)
            if shared or directives.section_of(flow.node_of(producer)) != section:
                continue
            if fused := _quickest_fusion(chip, producer, group, section.fusions):
                group = fused
                del by_result[name]
        by_result[flow.result_of(group)] = group
    return list(by_result.values())


def _quickest_fusion(
    chip: _Chip, producer: Group, reader: Group, strategies: tuple[ScheduleStrategy, ...]
) -> Group | None:
    first, second = chip.tile(producer), chip.tile(reader)
    if first is None or second is None:
        return None
    ops = tuple(sorted({*producer.ops, *reader.ops}))
    fused = [tiling for strategy in strategies if (tiling := chip.tile(Group(ops, strategy)))]
    best = min(fused, key=lambda tiling: tiling.seconds, default=None)
    return best.group if best and best.seconds < first.seconds + second.seconds else None


def _place_constants(flow: Dataflow) -> tuple[dict[str, int], int]:
    addresses, end = {}, 0
    for name in flow.program.constants:
        addresses[name] = end
        end += aligned(flow.nbytes(name))
    return addresses, end


def _warn_of_fallbacks(flow: Dataflow, tilings: list[Tiling], hardware: Hardware) -> None:
    in_place = (flow.node_of(tiling.group) for tiling in tilings if tiling.buffering is Buffering.IN_PLACE)
    if nodes := list(map(repr, dict.fromkeys(in_place))):
        events.warn(
            f"No tile of {abridged(nodes)} fits the on-chip memory of {hardware.name}. Our program works in "
            "DDR there instead; a vendor's compiler may refuse the model."
        )
