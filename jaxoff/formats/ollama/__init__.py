"""Ollama's Modelfile. Ollama runs Go templates, and a model has a Jinja one.

`probing.py` learns from renderings what the Jinja template puts around each message, `layout.py`
holds that, and `go_template.py` writes it in Go.
"""
