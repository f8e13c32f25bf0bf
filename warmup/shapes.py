"""Shapes: what stays the same between the calls that one layer makes."""

import json
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, order=True)
class Shape:
    """A kind of DeepGEMM call on a per-rank weight of `groups` x `n` x `k`. M is not part of it."""

    kind: str
    n: int
    k: int
    groups: int = 1
    num_sms: int = 0  # 0 is the whole GPU
    psum: bool = False  # contiguous kinds: groups are given by their end rows, not row by row
    fitted: bool = False  # contiguous kinds: the server fits the row alignment to each call
    page: int = 0  # paged kinds: tokens in a KV page
    # For kinds that are called in several ways: "vllm"; and for logits, "vllm-bf16", "vllm-older" and "bounded".
    style: str = ""
    template: str = ""  # the recorded kind: the call itself, as JSON

    def to_json(self) -> dict[str, Any]:
        always = ("kind", "n", "k", "groups")
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if field.name in always or value != field.default}

    @property
    def options(self) -> str:
        """The less usual settings, in words."""
        words = (
            self.num_sms and f"{self.num_sms} SMs",
            self.psum and "psum",
            self.fitted and "fitted alignment",
            self.page and f"page {self.page}",
            self.style == "bounded" and "bounded width",
        )
        return ", ".join(word for word in words if isinstance(word, str))

    def __str__(self) -> str:
        text = f"{self.kind}:{self.n}x{self.k}" + (f"x{self.groups}" if self.groups != 1 else "")
        notes = ", ".join(filter(None, [self.template and json.loads(self.template)["function"], self.options]))
        return f"{text} ({notes})" if notes else text
