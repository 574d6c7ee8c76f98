"""Lets vLLM on a CPU serve an adapter over a model with experts. Name it in `--worker-extension-cls`.

With adapters on, vLLM computes the experts with Triton, which its CPU build lacks. Our adapters leave the routed
experts as they are, so its ordinary CPU kernel can compute them. How it loads and applies an adapter does not change.
"""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

complete = FusedMoEConfig.__post_init__


def complete_without_adapters(config):
    config.is_lora_enabled = False
    complete(config)


FusedMoEConfig.__post_init__ = complete_without_adapters


class Extension:
    """vLLM imports this module in its worker to find this class."""
