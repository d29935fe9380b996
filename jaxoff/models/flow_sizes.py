"""What a sample takes in memory inside a model, beside its hidden state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FlowSizes:
    """Each is a count of values, for the block that needs the most.

    Attributes:
        heads: the heads of an attention, each of which has its own scores.
        kv_width: the width of one token's keys.
        state_size: the size of a block's recurrent state, for one sample.
        extra_flow_width: the most that a token has in the flow, beside its hidden state.
    """

    heads: int
    kv_width: int
    state_size: int
    extra_flow_width: int

    def cache_bytes(self, length: int, itemsize: int) -> int:
        """The most that one attention keeps of one sample."""
        return max(2 * length * self.kv_width * itemsize, 4 * self.state_size)
