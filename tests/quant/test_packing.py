import numpy as np
import pytest
import torch

from jaxoff.quant.packing import pack, unpack


# 37 rows end inside a word at every width, and 96 fill whole ones.
@pytest.mark.parametrize(("bits", "rows"), [*((bits, 37) for bits in range(2, 9)), (3, 96), (5, 1)])
def test_columns_are_little_endian_bit_streams(bits, rows):
    codes = np.random.default_rng(bits * rows).integers(0, 2**bits, (rows, 3))
    words = np.asarray(pack(codes, bits))
    assert words.shape == (-(-rows * bits // 32), 3)
    for column in range(3):
        stream = sum(int(code) << (bits * row) for row, code in enumerate(codes[:, column]))
        assert int.from_bytes(words[:, column].tobytes(), "little") == stream
    np.testing.assert_array_equal(unpack(words, bits, rows), codes)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_compressed_tensors_packs_alike(bits):
    from compressed_tensors.compressors import pack_to_int32

    codes = np.random.default_rng(0).integers(0, 2**bits, (96, 3))
    theirs = pack_to_int32(torch.tensor(codes.T - 2 ** (bits - 1), dtype=torch.int8), bits)
    np.testing.assert_array_equal(np.asarray(pack(codes, bits)).view(np.int32).T, theirs)
