"""A draft model beside a served one. Both are made up, and their time is counted, not measured."""

import json
import random
import zlib
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from choosing import DELTA, GAMMA, ops_for

from text_generation_proto.generate_pb2 import Sampling, Slice, Step
from text_generation_server.drafting.contexts import Contexts
from text_generation_server.drafting.costs import PassCosts
from text_generation_server.drafting.drafter import Drafter
from text_generation_server.drafting.model import PASS_ROWS, ModelProposer
from text_generation_server.grammar import GrammarError, Vocabulary, compile_grammar
from text_generation_server.kernels import available_isas
from text_generation_server.models.decoder import BLOCK_TOKENS
from text_generation_server.sampling.guides.guide import GrammarGuide
from text_generation_server.sampling.state import SamplingState
from text_generation_server.shard.lookahead import Lookahead, RequestStep
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 0
PIECES = ["</s>", *map(chr, range(32, 127)), '{"', '":', ' "', ' "a', '",', "name", "size", "ab", "", ""]
VOCABULARY = Vocabulary([piece.encode() for piece in PIECES], eos_token_ids=[EOS])
CHOOSER = HeterogeneousNextTokenChooser(ops_for(available_isas()[0]), VOCABULARY, GAMMA, DELTA)
WORD = {"type": "string", "pattern": "^[a-f]{6}$"}
SCHEMA = {"type": "object", "properties": {"name": WORD, "size": WORD}, "required": ["name", "size"]}
GRAMMAR = compile_grammar({"type": "json", "value": SCHEMA | {"additionalProperties": False}}, VOCABULARY)


@cache
def _noise(text):
    return np.random.default_rng(zlib.crc32(text)).normal(size=(2, len(PIECES))).astype(np.float32)


def model(tokens, error=0):
    """It reads the last 20 tokens, and never ends a free text."""
    own, other = _noise(bytes(tokens[-20:]))
    logits = torch.from_numpy(8 * (own + error * other))
    logits[[EOS, -2, -1]] = -100
    return logits


class Machine:
    """A served model whose rows are nearly free up to `knee`, and a draft model with a paged cache."""

    def __init__(
        self, knee=10, error=0.15, share=0.06, blocks=512, positions=4096, width=0, timed=True, slots=0
    ):
        self.now, self.steps, self.passes, self.drafted, self.accepted = 0, 0, [], 0, 0
        self.knee, self.error, self.share, self.timed = knee, error, share, timed
        self.blocks, self.positions, self.width = blocks, positions, len(PIECES) + width
        self._slots, self.states, self._states = {}, slots, {}

    def cost(self, rows):
        return max(1, rows / self.knee) + 0.15 * min(1, rows / self.knee)

    def forward(self, spans, wanted):
        texts = []
        for span in spans:
            start, tokens, table, *_ = span
            end = start + len(tokens)
            assert tokens and end <= self.positions and max(table) < self.blocks and max(tokens) < self.width
            slots = [(table[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(end)]
            self._slots.update(zip(slots[start:], tokens, strict=True))
            text = [self._slots[slot] for slot in slots]
            if self.states:
                state, drafts = self._states[span.slot] if start else ([], [])
                assert state + drafts[: span.accepted] + tokens == text
                assert (
                    span.slot < self.states and 0 <= span.accepted <= len(drafts) and 0 <= span.drafted <= 8
                )
                self._states[span.slot] = text[: end - span.drafted], text[end - span.drafted :]
            texts += [text[max(at - 19, 0) : at + 1] for at in range(start, end)]
        assert len(texts) <= PASS_ROWS
        self.passes.append((len(spans), len(texts)))
        self.now += self.share * self.cost(len(texts))
        logits = torch.full((len(wanted), max(self.width, len(PIECES))), 99.0)
        for row, at in enumerate(wanted):
            logits[row, : len(PIECES)] = model(texts[at], self.error)
        return logits[:, : self.width]

    def discard_from(self, unused):
        self._slots = {slot: token for slot, token in self._slots.items() if slot[0] < unused.blocks}
        self._states = {slot: state for slot, state in self._states.items() if slot < unused.slots}

    def start(self, draft_model=True, most=8):
        costs = PassCosts(8)
        proposer = ModelProposer(
            self,
            Contexts(self.blocks, self.positions, kept=4 * self.timed, slots=self.states),
            CHOOSER,
            PassCosts(8, scale=0.04),
            (lambda: self.now / costs.scale) if self.timed else None,
            widths=(self.width, len(PIECES)),
            jump_forward=True,
        )
        self.drafter = Drafter(most, costs, self.timed, [proposer] * draft_model)
        return self

    def serve(self, states, batch=1):
        waiting, outputs = list(enumerate(states)), [[] for _ in states]
        running, unknown, drafts = {}, {}, {}
        while waiting or running:
            while waiting and len(running) < batch:
                request, state = waiting.pop(0)
                running[request], unknown[request] = state, state.prompt_length
                self.drafter.start(state)
            logits, parts, step = [], {}, Step()
            for request, state in running.items():
                known, draft = state.input_ids.tolist(), drafts.get(request, [])
                assert len(draft) < state.left
                parts[request] = RequestStep(state, len(logits), draft)
                logits += [model(known + draft[:count]) for count in range(len(draft) + 1)]
                step.slices.append(Slice(id=request, tokens=[1] * (unknown[request] + len(draft))))
            Lookahead(CHOOSER, True).run(torch.stack(logits), list(parts.values()))
            time = self.cost(sum(len(piece.tokens) for piece in step.slices))
            self.now, self.steps = self.now + time, self.steps + 1
            self.drafter.record(step, time)
            for request, part in parts.items():
                assert not part.state.error
                outputs[request] += part.chosen
                unknown[request] = max(len(part.chosen) - part.accepted, 1)
                self.drafted, self.accepted = self.drafted + len(part.draft), self.accepted + part.accepted
                if not part.state.left or part.chosen[-1].token == EOS:
                    del running[request], unknown[request]
                    self.drafter.release([request])
            drafts = self.drafter.draft(running, sum(unknown.values()))
        return outputs


def request(seed=0, prompt=30, tokens=48, grammar=False, scope=b"", **sampling):
    if isinstance(prompt, int):  # it opens with a token that a narrower model lacks
        prompt = [len(PIECES) - 1, *random.Random(seed).choices(range(1, len(PIECES) - 2), k=prompt - 1)]
    guide = GrammarGuide(GRAMMAR.matcher(), tokens) if grammar else None
    state = SamplingState(prompt, Sampling(seed=seed, **sampling), guide, max_new_tokens=tokens)
    state.cache_scope = scope
    return state


def mixed():
    settings = [
        {},
        {"sample": True, "temperature": 2, "top_p": 0.9, "top_n_tokens": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 2, "logit_bias": {5: 9}},
        {"grammar": True},
        {"grammar": True, "sample": True, "watermark": True},
    ]
    return [request(seed, 20 + 9 * seed, **each) for seed, each in enumerate(settings * 2)]


def speed_up(requests, batch=1, **machine):
    plain, drafting = Machine(**machine).start(most=0), Machine(**machine).start()
    assert drafting.serve(requests(), batch) == plain.serve(requests(), batch)
    return plain.now / drafting.now


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "machine", [{}, {"timed": False}, {"width": 7}, {"width": -2}, {"positions": 48}, {"blocks": 6}], ids=str
)
def test_it_saves_time_and_changes_no_token_or_logprob(machine, batch):
    assert speed_up(mixed, batch, knee=30, **machine) > 1.2


@pytest.mark.parametrize("machine", [{"slots": 8}, {"slots": 2}, {"slots": 3, "positions": 48}], ids=str)
def test_a_recurrent_draft_model_takes_only_certain_tokens_into_its_states(machine, caplog):
    assert speed_up(mixed, 3, knee=30, **machine) > 1.1 and "has failed" not in caplog.text


@pytest.mark.parametrize("index", range(5))
def test_the_served_model_as_its_own_draft_is_right_under_any_settings(index):
    machine = Machine(knee=100, error=0, share=0.01).start()
    (output,) = machine.serve([mixed()[index]])
    assert machine.steps <= len(output) / 4 + 1
    if index < 3:
        assert machine.accepted == machine.drafted
    else:  # this model doesn't keep to the usual split of forced text, which is guessed too
        assert json.loads("".join(PIECES[each.token] for each in output[:-1])).keys() == {"name", "size"}


def test_a_batch_shares_each_pass():
    machine = Machine(knee=100, error=0).start()
    machine.serve([request(seed) for seed in range(4)], batch=4)
    assert machine.passes[1][0] == 4 and len(machine.passes) < 60


@pytest.mark.parametrize("batch", [1, 2, 4, 16])
@pytest.mark.parametrize("machine", [{"knee": 2}, {"error": 9}, {"share": 1}], ids=str)
def test_it_costs_under_3_percent_where_rows_are_dear_or_it_is_wrong_or_slow(machine, batch):
    assert speed_up(lambda: [request(seed) for seed in range(16)], batch, **machine) > 0.97


@pytest.mark.parametrize(("prompt", "tokens", "batch"), [(30, 1, 1), (30, 2, 1), (2000, 8, 1), (30, 20, 16)])
def test_it_reads_no_prompt_that_could_not_pay(prompt, tokens, batch):
    machine = Machine(knee=5).start()
    machine.serve([request(seed, prompt, tokens) for seed in range(batch)], batch)
    assert not machine.passes


def test_a_long_prompt_is_read_in_parts_once_its_answer_proves_long():
    machine = Machine().start()
    machine.serve([request(prompt=700, tokens=100)])
    assert [rows for _, rows in machine.passes[:3]] == [16, PASS_ROWS, PASS_ROWS] and machine.steps < 60


def test_one_pause_does_not_end_its_drafts_for_good():
    machine = Machine(error=0).start()

    def pause(*rows):
        machine.now += 1e6
        del machine.forward
        return machine.forward(*rows)

    machine.forward = pause
    machine.serve([request(seed) for seed in range(70)])
    machine.steps = 0
    machine.serve([request(70)])
    assert machine.steps < 20


@pytest.mark.parametrize("scope", [b"", b"another caller"])
def test_a_next_turn_goes_on_from_what_was_read_for_the_same_caller(scope):
    machine = Machine(error=0).start()
    machine.serve([first := request(prompt=100)])
    machine.passes, machine.steps = [], 0
    machine.serve([request(prompt=[*first.input_ids.tolist(), 5, 6], scope=scope)])
    assert (machine.passes[0][1] > 100) == bool(scope) and machine.steps < 20


@pytest.mark.parametrize(("dropped", "reads_again"), [(0, False), (20, True)])
def test_a_recurrent_one_goes_on_only_if_the_next_turn_has_all_that_it_read(dropped, reads_again, caplog):
    machine = Machine(error=0, slots=2).start()
    machine.serve([first := request(prompt=100)])
    machine.passes, machine.steps = [], 0
    machine.serve([request(prompt=[*first.input_ids.tolist()[: 148 - dropped], 5, 6])])
    assert (machine.passes[0][1] > 100) == reads_again and machine.steps < 20 and not caplog.text


def test_without_a_clock_a_requests_drafts_depend_on_it_alone():
    fresh, used = Machine(timed=False).start(), Machine(timed=False, share=5, knee=1).start()
    used.serve([request(), *mixed()], batch=2)
    used.passes, used.drafted = [], 0
    assert fresh.serve([request()]) == used.serve([request()])
    assert fresh.passes == used.passes and fresh.drafted == used.drafted > 0


@pytest.mark.parametrize("fault", ["raises", "nan", "fork", "count_allowed"])
def test_a_drafts_failure_harms_no_request(fault, monkeypatch, caplog):
    expected, machine = Machine().start(most=0).serve(mixed()), Machine(knee=100)
    if fault == "raises":
        machine.forward = broken = Mock(side_effect=MemoryError)
    elif fault == "nan":
        machine.forward = broken = Mock(side_effect=lambda *rows: Machine.forward(machine, *rows) * np.nan)
    else:
        monkeypatch.setattr(GrammarGuide, fault, broken := Mock(side_effect=GrammarError("a work limit")))
    assert machine.start().serve(mixed()) == expected and 1 <= broken.call_count <= 11
    assert caplog.text.count("The draft model has failed") == (fault == "raises")
