"""A file for each public function."""
