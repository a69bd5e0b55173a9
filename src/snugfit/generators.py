"""The generator that a device's random ops draw from when they are given none."""

import contextlib
from collections.abc import Iterator

import torch


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    backend = torch.get_device_module(device)
    backend.init()
    return backend.default_generators[device.index]  # type: ignore[no-any-return]


@contextlib.contextmanager
def borrowed_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Its state is put back afterwards."""
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


def state_of(generator: torch.Generator) -> bytes:
    """As bytes, which unlike a tensor take nothing of the budget."""
    return generator.get_state().numpy().tobytes()


def set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
