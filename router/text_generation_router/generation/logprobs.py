"""Which tokens a reply's logprobs list: those of its text, so neither the final EOS nor a stripped stop."""

from collections.abc import Callable

from text_generation_router.generation.state import Generation, Token


def shown_tokens(generation: Generation, among: range, with_eos: bool = False) -> list[Token]:
    """Those that the tokens `among` release. One that may belong to a stop string waits, as its text does."""
    tokens, request, stop = generation.tokens, generation.request, generation.output.stop
    if not among:
        return []
    stops = request.stop if stop and request.strip_stop else ()
    longest = max(map(len, stops), default=0)

    def settled(count: int) -> int:
        if not (stop and stops):
            return count
        generation.settled = _split(tokens, range(generation.settled, count), longest, stop.first_start)[0]
        return generation.settled

    start, reason = settled(among.start), generation.finish_reason
    if not reason:
        return tokens[start : settled(among.stop)]
    if stop and stop.stopped and stops:
        end, kept = _split(tokens, range(among.stop), longest, lambda text: _last(text, stop.found))
        return tokens[start:end] + ([tokens[end]._replace(text=kept, cut=True)] if kept else [])
    # An output that was steered to its EOS is reported as `length` too.
    ends_in_eos = not with_eos and tokens[-1].special and (reason != "length" or request.guided)
    return tokens[start : among.stop - ends_in_eos]


def _last(text: str, found: str) -> int:
    return text.rindex(found) if found in text else len(text)


def _split(tokens: list[Token], among: range, reach: int, find: Callable[[str], int]) -> tuple[int, str]:
    """The token at the place that `find` gives in the last `reach` or more characters, and its text so far.

    A character's first bytes have no text of their own, so they go with the token that completes it.
    """
    at, text = among.stop, ""
    while at > among.start and len(text) < reach:
        at -= 1
        text = tokens[at].text + text
    place = find(text)
    while at < among.stop and place >= len(tokens[at].text):
        place -= len(tokens[at].text)
        at += 1
    while at and not place and not tokens[at - 1].text:
        at -= 1
    return at, tokens[at].text[:place] if place else ""
