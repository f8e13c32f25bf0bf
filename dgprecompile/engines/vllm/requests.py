"""Turns a rehearsal's prompts into the requests that vLLM's front end would send its engine core."""

from functools import cached_property
from typing import Any

from dgprecompile.engines.rank import Prompt
from dgprecompile.engines.tokenizer import small_tokenizer
from dgprecompile.models.vision import Tower


def image_modality(model_config: Any) -> str | None:
    """vLLM's name for this model's images, unless the flags allow a request none."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if not model_config.is_multimodal_model:
        return None
    allowed = MULTIMODAL_REGISTRY.get_processing_info(model_config).allowed_mm_limits
    return next((name for name in ("image", "vision_chunk") if allowed.get(name)), None)


class Requests:
    def __init__(self, core: Any, tower: Tower | None) -> None:
        self._core, self._config, self._tower = core, core.vllm_config, tower

    def make(self, name: str, prompt: Prompt) -> Any:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams
        from vllm.v1.request import Request

        options = {"temperature": 0, **prompt.options}
        if self._config.speculative_config:  # vLLM refuses these with a draft model
            options = {key: value for key, value in options.items() if key not in ("min_p", "logit_bias")}
        regex, bad_words, adapter = (options.pop(key, None) for key in ("regex", "bad_words", "adapter"))
        sampling = SamplingParams(max_tokens=prompt.new_tokens, ignore_eos=True, detokenize=False, **options)
        sampling._bad_words_token_ids = bad_words
        if regex:
            chosen = self._config.structured_outputs_config.backend
            sampling.structured_outputs = StructuredOutputsParams(regex=regex)
            sampling.structured_outputs._backend = "xgrammar" if chosen == "auto" else chosen
        tower = self._tower if prompt.image else None
        request = Request(
            request_id=name,
            prompt_token_ids=prompt.with_image(tower) if tower else list(prompt.tokens),
            sampling_params=sampling,
            pooling_params=None,
            mm_features=[self._image(name, tower, prompt.image)] if tower and prompt.image else None,
            lora_request=self._adapter if adapter else None,
            block_hasher=self._core.request_block_hasher,
        )
        if regex:
            self._grammars.grammar_init(request)
        return request

    def _image(self, name: str, tower: Tower, size: tuple[int, int]) -> Any:
        from vllm.multimodal import inputs

        (pixels, grid), modality = tower.tensors(*size), image_modality(self._config.model_config)
        fields = {
            "pixel_values": inputs.MultiModalFieldConfig.flat(modality, [slice(0, len(pixels))]),
            tower.grid: inputs.MultiModalFieldConfig.batched(modality, keep_on_cpu=True),
        }
        tensors = {
            "pixel_values": pixels.new_empty(pixels.shape, dtype=self._config.model_config.dtype),
            tower.grid: grid,
        }
        return inputs.MultiModalFeatureSpec(
            data=inputs.MultiModalKwargsItems.from_hf_inputs(tensors, fields)[modality][0],
            modality=modality,
            identifier=name,
            mm_position=inputs.PlaceholderRange(offset=1, length=tower.tokens(*size)),
        )

    @cached_property
    def _grammars(self) -> Any:
        manager = self._core.structured_output_manager
        manager.tokenizer, manager._use_async_grammar_compilation = small_tokenizer(), False
        return manager

    @cached_property
    def _adapter(self) -> Any:
        """One of vLLM's own dummy adapters. Its kernels go by the flags' largest rank, and not by an adapter's."""
        from vllm.lora.request import LoRARequest

        manager = self._core.model_executor.driver_worker.worker.model_runner.lora_manager
        manager.add_dummy_lora(request := LoRARequest("adapter", 1, "unused"), manager.get_dummy_lora_warmup_rank(8))
        return request
