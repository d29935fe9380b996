"""From what users have (files, strings, rows, token ids) to padded batches of tokens."""
