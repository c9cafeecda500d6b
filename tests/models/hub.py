"""Trained models' files. Tests download nothing, and skip what Hugging Face's cache lacks."""

import pytest


def cached(repository, file):
    path = pytest.importorskip("huggingface_hub").try_to_load_from_cache(repository, file)
    return path if isinstance(path, str) else pytest.skip(f"needs `hf download {repository} {file}`")
