"""The terms in which a family says what it is in llama.cpp: tensors' names, and a header's keys.

Nothing here reads or writes a file. `formats/gguf/` does that, from these descriptions.
"""
