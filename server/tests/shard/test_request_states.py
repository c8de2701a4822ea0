from concurrent.futures import Future
from itertools import permutations
from unittest.mock import Mock

import pytest

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.sampling.state import SamplingState
from text_generation_server.shard.request_states import RequestStates


@pytest.mark.parametrize(
    "order", [*permutations(["add", "cancel", "release"]), *permutations(["add", "close"])]
)
def test_an_ended_request_is_closed_once_and_forgotten_in_any_order(order):
    states, gone, warper = RequestStates(SamplingState.close), Future(), Mock()
    events = {
        "add": lambda: states.add(7, SamplingState([1], Sampling(), warpers=[warper]), gone),
        "cancel": lambda: gone.set_result(None),
        "release": lambda: states.release([7]),
        "close": states.close,
    }
    for name in order:
        events[name]()
    warper.close.assert_called_once()
    with pytest.raises(KeyError):
        states[7]
