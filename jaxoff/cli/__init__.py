"""The `jaxoff` command."""
