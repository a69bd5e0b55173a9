import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ("24GiB", 24 << 30),
        ("24 gb", 24 * 10**9),
        ("1.5G", 1_500_000_000),
        (" 512 mib ", 512 << 20),
        ("2Gi", 2 << 30),
        ("1000", 1000),
        ("1000 B", 1000),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (12345, 12345),
    ],
)
def test_reads_memory_as_people_type_it(amount, expected):
    assert parse_bytes(amount) == expected


@pytest.mark.parametrize(
    "amount", ["", "GiB", "24 gigs", "1,5G", "-1GB", "0", "1.2.3G", "80%", 0, -5, 0.5, float("nan")]
)
def test_refuses_what_is_no_amount_and_repeats_it(amount):
    with pytest.raises(ValueError, match="memory=") as error:
        parse_bytes(amount)
    assert repr(amount) in str(error.value)


@pytest.mark.parametrize("amount", [True, [1], b"1G"])
def test_refuses_other_types(amount):
    with pytest.raises(TypeError):
        parse_bytes(amount)


@settings(derandomize=True)
@given(st.integers(1, 1 << 45))
def test_a_printed_amount_is_enough_when_typed_back(count):
    assert count <= parse_bytes(format_bytes(count)) <= count * 1.02
