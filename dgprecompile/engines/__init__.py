"""How SGLang and vLLM shard a model, call DeepGEMM, and place its cache."""
