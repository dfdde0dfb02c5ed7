from hypothesis import given, settings
from hypothesis import strategies as st

from servicer.processing.output_parsers.scanner import Scanner


def first_match(text, needles):
    for end in range(len(text) + 1):
        if found := [needle for needle in needles if text[:end].endswith(needle)]:
            needle = max(found, key=len)
            return text[: end - len(needle)], needle
    return text, None


@settings(max_examples=300)
@given(st.lists(st.text("ab]^\n", max_size=4)), st.lists(st.text("ab]^\n", min_size=1, max_size=4)))
def test_the_match_is_the_one_that_reading_a_character_at_a_time_finds(pieces, needles):
    scanner, released, needle = Scanner(needles), "", None
    for piece in pieces:
        clear, needle, _ = scanner.feed(piece)
        released += clear
        if needle:
            break
    assert (released + scanner.flush(), needle) == first_match("".join(pieces), needles)


def test_only_what_could_begin_a_needle_is_held_back():
    scanner = Scanner(["STOP"])
    assert scanner.feed("Say ST") == ("Say ", None, "")
    assert scanner.feed("AY") == ("STAY", None, "")
