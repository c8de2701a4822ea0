"""Further calls of tools, through the chooser, with a model that follows a script."""

import pytest
import torch
from choosing import DELTA, GAMMA, ops_for
from replies import FORMATS, guide_for, read, request_for, tool

from text_generation_proto.generate_pb2 import Sampling, Token
from text_generation_server.grammar import Vocabulary
from text_generation_server.sampling.state import SamplingState
from text_generation_server.shard.lookahead import Lookahead, RequestStep
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 256
PIECES = [*(bytes([byte]) for byte in range(256)), b"", b'{"', b"}\n", b"},", b' {"', b"[TOOL_CALLS]"]
VOCABULARY = Vocabulary(PIECES, eos_token_ids=EOS)
CHOOSER = HeterogeneousNextTokenChooser(ops_for("torch"), VOCABULARY, GAMMA, DELTA)
TOOLS = [tool("say", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})]
PARALLEL = {name: form for name, form in FORMATS.items() if form.between is not None}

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


def generate(form, script, shortcuts, replay=(), **sampling):
    request = request_for(form, tools=TOOLS, must_call=True)
    state = SamplingState([1], Sampling(**sampling), guide_for(request, VOCABULARY, 999), max_new_tokens=999)
    state.replay = [Token(id=token) for token in replay]
    lookahead, tokens = Lookahead(CHOOSER, shortcuts, 8 * shortcuts), []
    lookahead.start(state)
    while EOS not in tokens:
        assert state.left and not state.error
        draft = lookahead.draft(state, 1)
        rows = [logits(script, tokens + draft[:count]) for count in range(len(draft) + 1)]
        lookahead.run(torch.stack(rows), [turn := RequestStep(state, 0, draft)])
        tokens += [each.token for each in turn.chosen]
    assert turn.chosen[-1].complete
    *_, made = read(request, b"".join(PIECES[token] for token in tokens).decode())
    assert all(complete for *_, complete in made)
    return [arguments[len('{"text": "') : -2] for _, arguments, _ in made], tokens


def then_words(form, *texts):
    return form.write(calls(*texts)).removesuffix(form.end) + form.between + "Done."


def test_a_model_that_wants_words_gets_no_further_call(form, shortcuts):
    assert generate(form, then_words(form, "a"), shortcuts)[0] == ["a"]
    assert generate(form, then_words(form, "a", "a"), shortcuts)[0] == ["a", "a"]
    assert generate(form, then_words(form, '}}"{', "b"), shortcuts)[0] == ['}}\\"{', "b"]


def test_the_model_decides_after_the_blank_line_that_it_wants(form, shortcuts):
    first, second = (form.head("say") + f'{{"text": "{text}"}}' + form.after + form.between for text in "ab")
    for rest, made in (("\n" + second, ["a", "b"]), ("\n", ["a"]), ("\n" * 9 + second, ["a"])):
        script = form.starts[0] + first + rest + "Done."
        texts, tokens = generate(form, script, shortcuts)
        assert texts == made
        assert generate(form, then_words(form, "a"), shortcuts, replay=tokens[:-1])[1] == tokens


@pytest.mark.parametrize(
    ("wanted", "made"), [("a" * 9, "aaaaa"), ("ab" * 6, "ababababa"), ("abacadaeafa", "abacadaeafa")]
)
def test_only_a_loop_is_ended(form, shortcuts, wanted, made):
    assert generate(form, then_words(form, *wanted), shortcuts)[0] == list(made)


def test_min_new_tokens_asks_for_more_repeats(form, shortcuts):
    script = then_words(form, *"a" * 7)
    _, tokens = generate(form, then_words(form, *"abcdefg"), shortcuts)
    assert len(generate(form, script, shortcuts, min_new_tokens=len(tokens) - 8)[0]) == 7


def test_a_replay_keeps_a_call_that_the_model_no_longer_wants(form, shortcuts):
    _, tokens = generate(form, then_words(form, "a", "b"), shortcuts)
    _, again = generate(form, then_words(form, "a"), shortcuts, replay=tokens[:-1])
    assert again[: len(tokens) - 1] == tokens[:-1]
