"""What each `effort` stands for, where the settings leave it open."""

from typing import NamedTuple


class Effort(NamedTuple):
    """Each pair of counts is for a CPU, and then for an accelerator."""

    method: str
    e2e_epochs: int
    drawn: tuple[int, int]  # samples from the data
    written: tuple[int, int]  # by the model, where there is no data


EFFORTS = {
    "fast": Effort("solve", 0, drawn=(64, 64), written=(64, 128)),
    "normal": Effort("block_ap", 0, drawn=(64, 128), written=(128, 256)),
    "best": Effort("block_ap", 1, drawn=(256, 512), written=(512, 2048)),
}
DRAWN_LENGTH = 256, 2048
WRITTEN_LENGTH = 256, 512  # shorter, since each token takes a whole walk
OWN_SHARE = 1 / 3  # of the tokens, beside text that is given
