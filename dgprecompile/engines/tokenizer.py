"""A small tokenizer, for requests with a grammar where the model's own is not at hand."""

import string
from typing import Any

# Every sampled token reads as 0 on the dry device, and this allows that one.
ANY_LETTERS = "[a-z]+"


def small_tokenizer() -> Any:
    """A `transformers` tokenizer with a token for each byte, of which the lower-case letters come first."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = dict.fromkeys([*string.ascii_lowercase, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
