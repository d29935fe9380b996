"""The products of a jaxpr: `keep_packed`, and taps on a user's code."""
