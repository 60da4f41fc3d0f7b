"""Random streams. Each is named, and depends only on its name and the seed that it comes from."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def derive_seed(seed: int, *name: str | int) -> int:
    """A seed for the named purpose. It has 31 bits, which every environment accepts."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *name))).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *name: str | int) -> np.random.Generator:
    return np.random.default_rng([seed, derive_seed(seed, *name)])


class GlobalGenerators:
    """The process-wide generators of `random`, numpy and torch. The lab draws nothing from them after it has
    built its nets, but users' environments and algorithms may."""

    def get_state(self) -> dict[str, Any]:
        _, python_words, gauss = random.getstate()
        _, numpy_words, *numpy_rest = np.random.get_state()
        torch = sys.modules.get("torch")
        return {
            "python": [np.array(python_words), gauss],
            "numpy": [numpy_words, *numpy_rest],
            "torch": [torch.get_rng_state().numpy()] if torch else [],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        random.setstate((3, tuple(state["python"][0].tolist()), state["python"][1]))
        words, position, has_gauss, gauss = state["numpy"]
        np.random.set_state(("MT19937", words, position, has_gauss, gauss))
        for words in state["torch"]:
            sys.modules["torch"].set_rng_state(sys.modules["torch"].tensor(words))

    def is_at(self, state: dict[str, Any]) -> bool:
        now = self.get_state()
        return all(np.array_equal(*pair) for key in state for pair in zip(state[key], now[key], strict=True))

    @staticmethod
    def seed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the process-wide generators for a while, then put them back as they were."""
    generators = GlobalGenerators()
    before = generators.get_state()
    generators.seed(seed)
    try:
        yield
    finally:
        generators.set_state(before)
