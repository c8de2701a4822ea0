"""The proposer that needs no model: it looks in a request's own text and grammar."""

from collections.abc import Sequence

from text_generation_server.drafting.proposer import Draft, Prices

_CHANCE_OF_USUAL_SPLIT = 0.9  # that the model ends forced text as the tokenizer would


class LookupProposer:
    def propose(self, drafts: Sequence[Draft], prices: Prices) -> None:
        for draft in drafts:
            state = draft.state
            if state.likely:
                draft.tokens = state.likely[: draft.most]
                draft.chances = [_CHANCE_OF_USUAL_SPLIT] * len(draft.tokens)
            elif state.ngrams:
                draft.tokens, draft.chances = state.ngrams.guess(draft.most, prices.least_chance)
                if draft.tokens and state.guide:
                    try:
                        draft.cut(state.guide.count_allowed(draft.tokens))
                    except Exception:  # as at a work limit, which the request's own tokens may never reach
                        draft.cut(0)
                        draft.most, state.ngrams = 0, None

    def release(self, requests: Sequence[int]) -> None:
        """The n-grams go with the sampling state."""
