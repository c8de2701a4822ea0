from concurrent.futures import Future
from itertools import permutations
from unittest.mock import Mock

import pytest

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.sampling.state import Choice
from text_generation_server.shard.request_states import Roster


@pytest.mark.parametrize(
    "order", [*permutations(["add", "cancel", "release"]), *permutations(["add", "close"])]
)
def test_an_ended_request_is_closed_once_and_forgotten_in_any_order(order):
    roster, gone, warper = Roster(), Future(), Mock()
    events = {
        "add": lambda: roster.add(7, Choice([1], Sampling(), warpers=[warper]), gone),
        "cancel": lambda: gone.set_result(None),
        "release": lambda: roster.release([7]),
        "close": roster.close,
    }
    for name in order:
        events[name]()
    warper.close.assert_called_once()
    with pytest.raises(KeyError):
        roster[7]
