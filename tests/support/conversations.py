"""Seeded conversations that grow, and are edited, reordered and branched."""

import json
import random

from .bodies import prose, text, tool

_MARKS = ["<|im_end|>", "<think>", "</think>", "<tool_response>", "<｜User｜>", "<|end|>", "[INST]"]
_ODDS = [" ", "\n\n", "e\u0301", "漢字", "👩‍👩‍👧", '{"a": 1.0}', "{{", "<"]
TOOLS = [tool(), tool("time", description="Tells it", strict=False)]


_TRAITS = {
    "mistral": {"text_beside_calls": False, "reasoning": False},
    "llama3.1": {"parallel_calls": False},
}


def conversations(pair, seed):
    """Of the kinds that the pair's model takes."""
    return Conversations(seed, **_TRAITS.get(pair.name, {}))


class Conversations:
    """`chats` gives one request after another, from a few conversations with one system prompt."""

    def __init__(
        self, seed, text_beside_calls=True, reasoning=True, parallel_calls=True, calls=True
    ):
        self._random = random.Random(seed)
        self._text_beside_calls, self._reasoning = text_beside_calls, reasoning
        self._most_calls = (3 if parallel_calls else 1) * calls
        self._system = {"role": "system", "content": self._words(2200)}

    def chats(self, count, histories=2):
        chance = self._random
        histories = [[self._system, self._user()] for _ in range(histories)]
        for _ in range(count):
            history = chance.choice(histories)
            change = chance.choices(_CHANGES, _WEIGHTS)[0]
            if change == "branch":
                history = history[: chance.choice(self._ends(history))]
                histories = [*histories[-3:], history]
            getattr(self, f"_{change}")(history)
            yield {"messages": json.loads(json.dumps(history))} | self._settings()

    def _settings(self):
        """Mostly the same, so that they are found again."""
        chance, settings = self._random, {"max_tokens": 9}
        if chance.random() < 0.85:
            settings["tools"] = TOOLS if chance.random() < 0.9 else TOOLS[::-1]
        if chance.random() < 0.2:
            settings |= chance.choice(
                [
                    {"max_tokens": chance.randrange(1, 99)},
                    {"cache_salt": chance.choice("ab")},
                    {"kv_transfer_params": {"do_remote_decode": True}},
                    {"temperature": 0.5},
                ]
            )
        return settings

    def _step(self, history):
        chance = self._random
        if not self._most_calls:
            return self._exchange(history)
        ids = [f"{chance.getrandbits(36):09x}" for _ in range(chance.randint(1, self._most_calls))]
        calls = [
            {"id": one, "type": "function", "function": {"name": "weather", "arguments": arguments}}
            for one in ids
            for arguments in [
                json.dumps({"city": self._words(20), "days": chance.choice([1, 1.0])})
            ]
        ]
        said = self._words(80) if self._text_beside_calls and chance.random() < 0.6 else None
        history.append(self._assistant(said) | {"tool_calls": calls})
        chance.shuffle(ids)
        history += [{"role": "tool", "tool_call_id": i, "content": self._words(700)} for i in ids]

    def _exchange(self, history):
        history += self._assistant(self._words(200)), self._user()

    def _several(self, history):
        for _ in range(4):
            self._random.choice([self._step, self._exchange])(history)

    def _branch(self, history):
        self._step(history)

    def _repeat(self, history):
        pass

    def _edit(self, history):
        at = self._random.choice([n for n, one in enumerate(history) if one["content"]])
        content = history[at]["content"]
        if isinstance(content, str):  # In the middle, where no sample of it shows the change.
            middle = len(content) // 2
            history[at] = history[at] | {"content": f"{content[:middle]}#{content[middle + 1 :]}"}

    def _first_line(self, history):
        clock = f"It is {self._random.getrandbits(12)}.\n"
        history[0] = self._system | {"content": clock + self._system["content"]}

    def _reorder(self, history):
        """Moves the first steps to the end, or drops them."""
        if cuts := self._ends(history)[1:-1]:
            cut = self._random.choice(cuts)
            history[2:] = history[cut:] + history[2:cut] * self._random.randrange(2)

    def _ends(self, history):
        """The lengths at which a request of this conversation could have ended."""
        starts = [at for at, one in enumerate(history) if one["role"] == "assistant"]
        return [*starts, len(history)]

    def _user(self):
        content = self._words(300)
        return {"role": "user", "content": [text(content)] if self._is_rare() else content}

    def _assistant(self, content):
        thinks = self._reasoning and self._random.random() < 0.4
        return {"role": "assistant", "content": content} | (
            {"reasoning": self._words(100)} if thinks else {}
        )

    def _is_rare(self):
        return self._random.random() < 0.15

    def _words(self, size):
        chance = self._random
        start = chance.randrange(len(prose()) - size)
        ends = [chance.choice(_MARKS + _ODDS) if self._is_rare() else "" for _ in "ab"]
        return ends[0] + "a" + prose()[start : start + size] + ends[1]


_CHANGES = ["step", "exchange", "several", "branch", "repeat", "edit", "first_line", "reorder"]
_WEIGHTS = [8, 3, 1, 2, 1, 2, 1, 1]
