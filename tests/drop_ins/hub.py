"""Models from the Hugging Face Hub, for tests that carry the `download` marker."""

import functools

import huggingface_hub
import pytest


def require(model):
    """Skips the test if `model` is neither cached nor within reach."""
    if reason := _obstacle(model):
        pytest.skip(f"cannot download {model}: {reason}")


@functools.cache
def _obstacle(model):
    try:
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(model, name)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        return type(error).__name__
    return None
