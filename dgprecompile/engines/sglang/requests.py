"""Turns a rehearsal's prompts into the requests that SGLang's tokenizer process would send its scheduler."""

import argparse
import json
import tempfile
import uuid
from array import array
from pathlib import Path
from typing import Any

from dgprecompile.engines.rank import Prompt, Served
from dgprecompile.engines.tokenizer import small_tokenizer
from dgprecompile.models.vision import Tower

_SAMPLING_NAMES = {"min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_ON_THE_REQUEST = {"logprobs", "prompt_logprobs", "adapter"}
# SGLang lacks two of these. For the third it has no kernel, and 0.5.16 fails in a batch where only some ask for it.
_NOT_SENT = {"allowed_token_ids", "bad_words", "logprob_token_ids"}


def adapter_folders(served: Served, given: argparse.Namespace) -> list[str] | None:
    """Write a folder with the config of each LoRA adapter.

    A server that gets its adapters later has one as large as its flags allow.
    """
    configs, targets = list(served.adapters), given.lora_target_modules
    if not configs and given.enable_lora and targets and given.max_lora_rank:
        configs = [{"r": given.max_lora_rank, "target_modules": "all" if "all" in targets else list(targets)}]
    folders = [tempfile.mkdtemp(prefix="adapter") for _ in configs]
    for folder, config in zip(folders, configs, strict=True):
        Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 1, **config}))
    return folders or None


def request_for(scheduler: Any, prompt: Prompt, tower: Tower | None, disaggregated: bool) -> Any:
    from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    given, name = prompt.options, uuid.uuid4()
    if given.keys() & {"regex", "min_tokens"} and not scheduler.tokenizer:
        _give_a_tokenizer(scheduler)
    options = {_SAMPLING_NAMES.get(key, key): given[key] for key in given.keys() - _ON_THE_REQUEST - _NOT_SENT}
    sampling = SamplingParams(**{"temperature": 0, **options}, max_new_tokens=prompt.new_tokens, ignore_eos=True)
    sampling.normalize(scheduler.tokenizer)
    image = _image(scheduler, prompt, tower, name.int >> 66) if prompt.image and tower else None
    request = TokenizedGenerateReqInput(
        **dict.fromkeys(("input_text", "input_embeds", "token_type_ids", "token_ids_logprob")),
        rid=name.hex,
        input_ids=array("q", image.input_ids if image else prompt.tokens),
        mm_inputs=image,
        sampling_params=sampling,
        return_logprob="logprobs" in given,
        logprob_start_len=0 if "prompt_logprobs" in given else -1,
        top_logprobs_num=given.get("logprobs", 0),
        stream=False,
        lora_id=next(iter(scheduler.tp_worker.model_runner.lora_manager.loras)) if "adapter" in given else None,
    )
    if disaggregated:  # as in SGLang's own warm-up, which has no partner either
        request.bootstrap_host, request.bootstrap_room = FAKE_BOOTSTRAP_HOST, name.int >> 96
    return request


def _give_a_tokenizer(scheduler: Any) -> None:
    from sglang.srt.constrained.base_grammar_backend import create_grammar_backend

    scheduler.tokenizer = tokenizer = small_tokenizer()
    tokenizer.additional_stop_token_ids = None
    backend = create_grammar_backend(scheduler.server_args, tokenizer, scheduler.model_config.vocab_size)
    scheduler.grammar_manager.grammar_backend = backend


def _image(scheduler: Any, prompt: Prompt, tower: Tower, identity: int) -> Any:
    import torch
    from sglang.srt.managers.schedule_batch import Modality, MultimodalDataItem, MultimodalProcessorOutput

    assert prompt.image
    (pixels, grid), tokens = tower.tensors(*prompt.image), prompt.with_image(tower)
    item = MultimodalDataItem(
        modality=Modality.IMAGE,
        hash=identity,
        offsets=[(1, tower.tokens(*prompt.image))],
        feature=pixels,
        model_specific_data={tower.grid: grid},
    )
    item.set_pad_value()
    padded = [item.pad_value if token == tower.token else token for token in tokens]
    image = MultimodalProcessorOutput(mm_items=[item], input_ids=tokens, padded_input_ids=padded)
    if scheduler.model_config.model_is_mrope:
        image.mrope_positions = torch.arange(len(tokens), device="cpu").repeat(3, 1)
        image.mrope_position_delta = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    return image
