"""`sluice simulate`, from Python."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sluice._native import simulator as _native
from sluice._npy import as_npy_files


class Generation(NamedTuple):
    tokens: list[int]
    logits: NDArray[np.float32]  # A row for each token.


class Simulator:
    """A compiled folder or a CMDQ file, loaded and checked once.

    `hw` is a preset such as "edge", or a hardware file; by default it is the folder's own.
    """

    def __init__(self, path: str | os.PathLike[str], hw: str | os.PathLike[str] | None = None):
        self._native = _native.Simulator(path, None if hw is None else os.fspath(hw))

    def figures(
        self, prompt: Iterable[int] | None = None, max_new_tokens: int = 20
    ) -> dict[str, Any]:
        """What `--json` prints, for the main queue or for a generation. Computes no values."""
        figures = json.loads(self._native.figures(_alone(prompt), max_new_tokens))
        figures.pop("generated_tokens", None)
        return figures

    def report(self, prompt: Iterable[int] | None = None, max_new_tokens: int = 20) -> str:
        """The page that `--report` writes."""
        return self._native.report(_alone(prompt), max_new_tokens)

    def run(
        self, inputs: Mapping[str, ArrayLike], shuffle: int | None = None
    ) -> dict[str, NDArray[Any]]:
        """The model's outputs by name. `shuffle` seeds a random order of execution."""
        outputs = self._native.run(as_npy_files(inputs), shuffle)
        return {name: np.load(io.BytesIO(file)) for name, file in outputs.items()}

    def generate(
        self,
        prompt: Iterable[int],
        max_new_tokens: int = 20,
        forced: Iterable[int] = (),
        shuffle: int | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> Generation:
        """Greedy tokens. While `forced` lasts, it is fed back in place of the tokens made.

        `inputs` are those besides the tokens, such as an encoder's output.
        """
        return self.generate_batch([prompt], max_new_tokens, [forced], shuffle, inputs)[0]

    def generate_batch(
        self,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: int = 20,
        forced: Iterable[Iterable[int]] = (),
        shuffle: int | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> list[Generation]:
        """The same for prompts of one length, up to the batch that the decoder was compiled for."""
        made = self._native.generate(
            _ids(prompts), max_new_tokens, _ids(forced), as_npy_files(inputs or {}), shuffle
        )
        return [
            Generation(tokens, np.frombuffer(logits, np.float32).reshape(len(tokens), -1).copy())
            for tokens, logits in made
        ]


def _ids(sequences: Iterable[Iterable[int]]) -> list[list[int]]:
    return [[int(token) for token in tokens] for tokens in sequences]


def _alone(prompt: Iterable[int] | None) -> list[list[int]] | None:
    return None if prompt is None else _ids([prompt])
