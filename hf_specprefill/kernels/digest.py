"""One name for the content of many tensors, which is the same in every process."""

from __future__ import annotations

import hashlib

from torch import Tensor

from .dispatch import checksum_backend


def digest(tensors: list[Tensor], settings: list[str | None]) -> bytes:
    """A name for the types, shapes and bytes of these tensors. Memory that several of them share is read once."""
    places = [(one.device, one.data_ptr(), one.dtype, one.shape, one.stride()) for one in tensors]
    backend, sums, whole = checksum_backend(), {}, {}
    for place, tensor in dict(zip(places, tensors, strict=True)).items():
        if not tensor.is_contiguous():  # a transposed matrix is read in the order in which it lies
            tensor = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        if tensor.is_contiguous():
            whole[place] = tensor
        else:  # one copy at a time
            (sums[place],) = backend.checksums([tensor.contiguous()])
    sums.update(zip(whole, backend.checksums([*whole.values()]), strict=True))
    lines = [f"{place[2]} {[*place[3]]} {place[4]} {sums[place]}" for place in places]
    return hashlib.blake2b("\n".join([*lines, *filter(None, settings)]).encode(), digest_size=16).digest()
