"""What the tests of reading share."""

from jaxoff.data.selection import select_samples
from jaxoff.data.sources import Data

TEXTS = [
    "Café au lait, s'il vous plait.",
    'She said "no",\tand left.',
    "Short.",
    "Über allen Gipfeln ist Ruh.",
]
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "bot", "content": "Yes"}]


def rows_of(params, data, samples="auto", seq_len="auto", seed=0, column="input_ids"):
    """The samples that calibration would take, without their padding.

    `column` is one of the batch's.
    """
    columns = select_samples(
        params, data if isinstance(data, Data) else Data(data), samples, seq_len, seed, 16, 48
    ).samples.columns
    mask = (
        columns[column.replace("input_ids", "attention_mask")]
        if column != "labels"
        else columns[column] != -100
    )
    return [ids[real].tolist() for ids, real in zip(columns[column], mask, strict=True)]
