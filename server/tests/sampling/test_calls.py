"""Further calls of tools, through the chooser, with a model that follows a script."""

import pytest
import torch
from choosing import DELTA, GAMMA, ops_for
from replies import FORMATS, guide_for, read, request_for, tool

from text_generation_proto.generate_pb2 import Sampling, Token
from text_generation_server.drafting.costs import PassCosts
from text_generation_server.drafting.drafter import Drafter
from text_generation_server.grammar import Vocabulary
from text_generation_server.sampling.guides import calls as calls_guide
from text_generation_server.sampling.state import SamplingState
from text_generation_server.shard.lookahead import Lookahead, RequestStep
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 256
PIECES = [*(bytes([byte]) for byte in range(256)), b"", b'{"', b"}\n", b"},", b' {"', b"[TOOL_CALLS]"]
VOCABULARY = Vocabulary(PIECES, eos_token_ids=EOS)
CHOOSER = HeterogeneousNextTokenChooser(ops_for("torch"), VOCABULARY, GAMMA, DELTA)
TOOLS = [tool("say", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})]
PARALLEL = {name: form for name, form in FORMATS.items() if form.betweens}

pytestmark = [
    pytest.mark.parametrize("form", PARALLEL.values(), ids=PARALLEL),
    pytest.mark.parametrize("shortcuts", [False, True], ids=["plain", "shortcuts"]),
]


def calls(*texts):
    return [("say", {"text": text}) for text in texts]


def logits(script, tokens):
    """The longer a token of the script, the better. EOS is the very last choice."""
    rest = script.encode()[len(b"".join(PIECES[token] for token in tokens)) :]
    scores = torch.tensor([len(piece) * rest.startswith(piece) for piece in PIECES], dtype=torch.float32)
    scores[EOS] = -1
    return scores


def generate(form, script, shortcuts, replay=(), budget=999, steered=False, **sampling):
    request = request_for(form, tools=TOOLS, must_call=True)
    state = SamplingState(
        [1], Sampling(**sampling), guide_for(request, VOCABULARY, budget), max_new_tokens=budget
    )
    state.replay = [Token(id=token) for token in replay]
    lookahead, tokens, marked = Lookahead(CHOOSER, shortcuts), [], False
    drafter = Drafter(8 * shortcuts, PassCosts(8), measured=False)
    drafter.start(state)
    while EOS not in tokens:
        assert state.left and not state.error
        draft = drafter.draft({1: state}, 1).get(1, [])
        rows = [logits(script, tokens + draft[:count]) for count in range(len(draft) + 1)]
        lookahead.run(torch.stack(rows), [turn := RequestStep(state, 0, draft)])
        tokens += [each.token for each in turn.chosen]
        marked |= any(each.steered for each in turn.chosen)
    assert turn.chosen[-1].complete and marked == steered
    *_, made = read(request, b"".join(PIECES[token] for token in tokens).decode())
    assert all(complete for *_, complete in made)
    return [arguments[len('{"text": "') : -2] for _, arguments, _ in made], tokens


def then_words(form, *texts):
    return form.write(calls(*texts)).removesuffix(form.ends[0]) + form.betweens[0] + "Done."


def test_a_model_that_wants_words_gets_no_further_call(form, shortcuts):
    assert generate(form, then_words(form, "a"), shortcuts)[0] == ["a"]
    assert generate(form, then_words(form, "a", "a"), shortcuts)[0] == ["a", "a"]
    assert generate(form, then_words(form, '}}"{', "b"), shortcuts)[0] == ['}}\\"{', "b"]


def test_the_model_decides_after_the_blank_line_that_it_wants(form, shortcuts):
    alone = form._replace(starts=("",), ends=form.betweens)
    first, second = (alone.write(calls(text)) for text in "ab")
    for rest, made in (("\n" + second, ["a", "b"]), ("\n", ["a"]), ("\n" * 9 + second, ["a"])):
        script = form.starts[0] + first + rest + "Done."
        texts, tokens = generate(form, script, shortcuts)
        assert texts == made
        assert generate(form, then_words(form, "a"), shortcuts, replay=tokens[:-1])[1] == tokens


@pytest.mark.parametrize(("wanted", "count"), [("aaa", 3), ("aaaa", 3), ("ababab", 5), ("aabaca", 6)])
def test_only_a_loop_is_ended_and_then_it_is_marked(form, shortcuts, wanted, count, monkeypatch):
    monkeypatch.setattr(calls_guide, "_MOST_REPEATS", 2)
    made, _ = generate(form, then_words(form, *wanted), shortcuts, steered=count < len(wanted))
    assert made == list(wanted[:count])


@pytest.mark.parametrize("blank", ["", "\n"])
def test_a_loop_ends_with_whole_calls_within_any_budget(form, shortcuts, blank):
    script = form._replace(betweens=(form.betweens[0] + blank,)).write(calls(*"a" * 9))
    three = len(generate(form, then_words(form, *"aaa"), shortcuts)[1])
    for budget in (three - 3, three, three + 2, three + 4, three + 20):
        made, _ = generate(form, script, shortcuts, budget=budget, steered=True)
        assert made == ["a"] * (2 if budget < three else 3 if budget > three + 6 else len(made))


def test_min_new_tokens_asks_for_more_repeats(form, shortcuts, monkeypatch):
    monkeypatch.setattr(calls_guide, "_MOST_REPEATS", 2)
    script = then_words(form, *"a" * 4)
    _, tokens = generate(form, then_words(form, *"abcd"), shortcuts)
    assert len(generate(form, script, shortcuts, min_new_tokens=len(tokens) - 8)[0]) == 4


def test_a_replay_keeps_a_call_that_the_model_no_longer_wants(form, shortcuts):
    _, tokens = generate(form, then_words(form, "a", "b"), shortcuts)
    _, again = generate(form, then_words(form, "a"), shortcuts, replay=tokens[:-1])
    assert again[: len(tokens) - 1] == tokens[:-1]
