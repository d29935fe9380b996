"""Checkpoints on disk: one file a format, reader beside writer, and `load` and `export` on top."""
