"""Routing and the experts' products against torch in float64."""

import numpy as np
import pytest
import torch
from decoding import make_runtime

from text_generation_server.kernels.memory import Arena
from text_generation_server.models.decoder import Span
from text_generation_server.models.weights.packed import activation_type, interleave, pack

EXPERTS, CHOSEN, SIZE, OUTPUTS = 5, 2, 64, 128


def bits(values):
    return values.bfloat16().view(torch.uint16).numpy()


class Mixture:
    def __init__(self, isa, width=64, format="BF16", threads=2):
        torch.manual_seed(0)
        shapes = ((SIZE, width), (SIZE, width), (OUTPUTS, SIZE))
        self.matrices = [(torch.randn(EXPERTS, *s) / s[1] ** 0.5).bfloat16().double() for s in shapes]
        runtime, arena = make_runtime(isa, threads), Arena()
        gates, ups, downs = map(bits, self.matrices)
        joined = [interleave(runtime, gate, up) for gate, up in zip(gates, ups, strict=True)]
        self.layers = [
            [(pack(runtime, arena, each, format), None) for each in part] for part in (joined, downs)
        ]
        self.runtime = runtime

    def __call__(self, inputs, logits):
        rows, dtype, program = len(inputs), activation_type(self.runtime), self.runtime.program()
        gated, products = (
            np.zeros((rows * CHOSEN, SIZE), dtype),
            np.zeros((rows * CHOSEN, OUTPUTS), np.float32),
        )
        inputs = inputs.float().numpy() if dtype is np.float32 else bits(inputs)
        program.route(logits.float().numpy(), CHOSEN, np.ones(EXPERTS, np.float32), normalized=True)
        program.linear_by_expert(inputs, self.layers[0], gated, gate="silu")
        program.linear_by_expert(gated, self.layers[1], products)
        program.mix(products, OUTPUTS, output := np.zeros((rows, OUTPUTS), np.float32))
        program.run([Span(0, [0] * rows, [0] * rows)], [])
        return torch.from_numpy(output)

    def expected(self, inputs, logits):
        best = logits.argsort(descending=True, stable=True)[:, :CHOSEN]
        weights = torch.zeros_like(logits).scatter(1, best, logits.gather(1, best).softmax(1))
        gates, ups, downs = self.matrices
        products = torch.nn.functional.silu(inputs @ gates.mT) * (inputs @ ups.mT) @ downs.mT
        return (weights.T[..., None] * products).sum(0)


def tokens(rows, width=64):
    """Their logits are full of ties."""
    return torch.randn(rows, width).bfloat16().double(), torch.randint(3, (rows, EXPERTS)).double()


@pytest.mark.parametrize(("format", "tolerance"), [("BF16", 0.01), ("Q8_0", 0.04)])
def test_a_token_gets_its_best_experts_whatever_its_company(isa, format, tolerance):
    width = 4096  # so that an expert has several blocks of rows
    mixture, alone = Mixture(isa, width, format), Mixture(isa, width, format, threads=1)
    inputs, logits = tokens(170, width)
    output, expected = mixture(inputs, logits), mixture.expected(inputs, logits)
    assert ((output - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()
    for rows in (slice(1), slice(7, 9), slice(100, 105), slice(150, 170)):
        assert torch.equal(alone(inputs[rows], logits[rows]), output[rows])


def test_logits_that_are_not_finite_harm_only_their_own_token(isa):
    mixture, (inputs, logits) = Mixture(isa), tokens(8)
    sound = mixture(inputs, logits)
    logits[0], logits[1], logits[2], logits[3, ::2] = torch.nan, torch.inf, -torch.inf, torch.nan
    output = mixture(inputs, logits)
    assert output[:4].isnan().all() and torch.equal(output[4:], sound[4:])


def test_buffers_without_a_slot_for_each_choice_are_refused(isa):
    program, floats = make_runtime(isa).program(), np.zeros((4, 64), np.float32)
    with pytest.raises(ValueError, match="routed"):
        program.mix(floats, 64, floats)
    program.route(floats, CHOSEN, np.ones(EXPERTS, np.float32), normalized=True)
    program.mix(floats, 64, floats)
    with pytest.raises(ValueError, match="more tokens than the buffers"):
        program.run([Span(0, [0] * 3, [0])], [])
