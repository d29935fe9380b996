"""A file for each public function, and what turns a `Config` into the values that
they hand down.
"""
