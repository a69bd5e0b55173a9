"""How the CPU reaches what is on the mock card."""

import torch


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


def next_seed(generator=None):
    """Stands for Philox's numbers. The real kernel moves the offset on, so equal states give equal draws."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    return hash((generator.initial_seed(), generator.get_offset())) % (1 << 31)
