"""GGUF, for llama.cpp and Ollama. `format.py` says what it holds, and leads to the rest."""

from jaxoff.formats.gguf.format import GGUF

__all__ = ["GGUF"]
