"""A fault in a schedule must show in its results."""

from dataclasses import replace

import numpy as np
import pytest

from qforge.core.errors import CheckFailed, UserError
from qforge.lowering.schedule import schedule
from qforge.runtime.instructions import Instruction, Memory, Sync
from qforge.runtime.machine import Machine
from tests.lowering.plans import model_of
from tests.lowering.scheduling import chain, computes_the_reference, lowered, npu


@pytest.fixture(scope="module")
def case():
    program, inputs = lowered(chain(size=8, layers=2))
    return program, schedule(program, npu(4000, cores=2)), inputs


def edited(scheduled, index, *replacements):
    old = scheduled.instructions
    return replace(scheduled, instructions=[*old[:index], *replacements, *old[index + 1 :]])


def places(scheduled, wanted):
    return [index for index, each in enumerate(scheduled.instructions) if wanted(each)]


@pytest.mark.parametrize("on", ["transfer", "matrix0", "vector1"])
def test_a_dropped_sync_shows(case, on):
    """Not every one: some guard a whole tensor, of which the tile needs only a part."""
    program, scheduled, inputs = case
    assert computes_the_reference(*case, laggard=on)
    syncs = places(scheduled, lambda each: isinstance(each, Sync) and each.on == on)
    harmless = [
        index for index in syncs if computes_the_reference(program, edited(scheduled, index), inputs, on)
    ]
    assert len(harmless) < len(syncs) / 2


def test_a_shifted_address_shows(case):
    program, scheduled, inputs = case
    for index in places(scheduled, lambda each: isinstance(each, Instruction) and each.kind == "conv"):
        x, *others = (conv := scheduled.instructions[index]).reads
        shifted = conv._replace(reads=(x._replace(address=x.address + 1), *others))
        assert not computes_the_reference(program, edited(scheduled, index, shifted), inputs)


def test_a_missing_tile_shows(case):
    program, scheduled, inputs = case
    last = places(
        scheduled, lambda each: isinstance(each, Instruction) and each.write.memory == Memory.ARENA
    )[-1]
    assert not computes_the_reference(program, edited(scheduled, last), inputs)


@pytest.mark.parametrize("address", [-8, 4000])
def test_an_address_outside_the_memory_is_refused(case, address):
    program, scheduled, inputs = case
    first = scheduled.instructions[0]
    stray = edited(scheduled, 0, first._replace(write=first.write._replace(address=address)))
    with pytest.raises(CheckFailed, match="reaches outside its memory"):
        Machine(program, stray).compute(program.ends, inputs)


def test_a_deadlock_is_reported(case):
    program, scheduled, inputs = case
    stuck = edited(scheduled, 0, Sync("transfer", "matrix0", 1), scheduled.instructions[0])
    with pytest.raises(CheckFailed, match="would wait for ever"):
        Machine(program, stuck).compute(program.ends, inputs)


def test_an_index_out_of_range_names_the_node():
    program, inputs = lowered(
        model_of("g (int64[5] i) => (float[] y) { y = Gather(table, i) }", table=(3, 4))
    )
    with pytest.raises(UserError, match=r"'Gather_0' cannot run.*index 7"):
        Machine(program, schedule(program, npu(500))).compute(
            program.ends, dict.fromkeys(inputs, np.full(5, 7))
        )
