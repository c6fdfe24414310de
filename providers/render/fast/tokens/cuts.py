"""Finds where a text can be cut so that its parts, tokenized apart, give the whole's tokens.

A tokenizer takes the added tokens out first, and treats what lies between them on its own.
"""

from collections import Counter, defaultdict

from .....core.requests import Json

_MOST_OPENERS = 2
_MOST_TRIES = 64


class Cuts:
    def __init__(self, added_tokens: list[Json], normalizes: bool) -> None:
        """`added_tokens` are as in a `tokenizer.json`."""
        by_start = defaultdict(list)
        for token in _always_matched(added_tokens, normalizes):
            by_start[token[:2]].append(token)
        self._by_start = {start: tuple(tokens) for start, tokens in by_start.items()}
        openers = Counter(token[0] for tokens in by_start.values() for token in tokens)
        self._openers = [opener for opener, _ in openers.most_common(_MOST_OPENERS)]

    def early_in(self, text: str) -> int:
        """A place to cut, whatever stands before and after the text. -1 if none is found soon."""
        for opener in self._openers:
            at = text.find(opener)
            for _ in range(_MOST_TRIES):
                if at < 0:
                    break
                if text.startswith(self._by_start.get(text[at : at + 2], ()), at):
                    return at
                at = text.find(opener, at + 1)
        return -1


def _always_matched(added_tokens: list[Json], normalizes: bool) -> list[str]:
    """The tokens before which a token ends, wherever they stand, and which change nothing there."""
    contents = [token["content"] for token in added_tokens]
    # Tokens that are not normalized are taken out first, even from inside one that is.
    first_out = {token["content"][0] for token in added_tokens if not token["normalized"]}
    conditional = [
        token["content"]
        for token in added_tokens
        if token["lstrip"]
        or token["single_word"]
        or (token["normalized"] and (normalizes or not first_out.isdisjoint(token["content"][1:])))
    ]
    conditional_starts = {one[:end] for one in conditional for end in range(1, len(one) + 1)}
    suffixes = {one[start:] for one in contents for start in range(1, len(one))}
    insides = "\0".join(one[1:] for one in contents)
    rivals = suffixes.union(conditional)
    return [
        token
        for token in contents
        if len(token) > 1
        and not (token[0].isalnum() or token[0].isspace() or token[0] == "_")
        and token not in conditional_starts
        and rivals.isdisjoint(token[:end] for end in range(1, len(token) + 1))
        and token not in insides
    ]
