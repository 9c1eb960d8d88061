import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacticopt import InputError
from tacticopt.core import text as units


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), (" 1H 30 min ", 5400), ("33ms", 0.033), ("2.5", 2.5), (7, 7)],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "0", "0s", "-5s", "5 parsecs", "m", "1h30", "nan", -1.0])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(InputError, match="90s"):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512M", 1 << 29), ("512MiB", 1 << 29), ("2 GB", 1 << 31), ("512", 1 << 29), ("1.5k", 1536)],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@given(st.integers(10, 10**6))
def test_a_printed_duration_reads_back(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds


@given(st.integers(0, 1 << 42))
def test_a_printed_size_reads_back(size):
    assert units.parse_size(units.format_size(size)) == size


@given(st.text(alphabet="0123456789.smhkMiB% -e", max_size=12) | st.text(max_size=8))
def test_any_text_gives_a_number_or_our_error(text):
    for parse in (units.parse_duration, units.parse_size, units.parse_percentage):
        try:
            value = parse(text)
        except InputError:
            continue
        assert value >= 0


@pytest.mark.parametrize(
    ("value", "text"), [(0.012345, "0.01235"), (1.5, "1.500"), (12345.6, "12346")]
)
def test_milliseconds_keep_four_digits(value, text):
    assert units.format_ms(value) == text
