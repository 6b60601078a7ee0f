import threading

import pytest

from qforge.core import events
from qforge.core.errors import UserError
from qforge.engine.prefetch import one_ahead


def test_the_next_item_is_made_while_the_caller_has_this_one(heard):
    made = [threading.Event() for _ in range(3)]

    def items():
        for number, event in enumerate(made):
            events.note(str(number))
            event.set()
            yield number

    for number in one_ahead(items()):
        assert all(event.wait(30) for event in made[: number + 2])
        assert not any(event.is_set() for event in made[number + 2 :])
    assert heard.notes == ["0", "1", "2"]


def test_an_error_reaches_the_caller_in_its_turn():
    def items():
        yield 1
        raise UserError("damaged")

    ahead = one_ahead(items())
    assert next(ahead) == 1
    with pytest.raises(UserError, match="damaged"):
        next(ahead)
