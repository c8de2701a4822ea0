import json

import pytest

from text_generation_proto.formats.tagged_reader import TaggedReader
from text_generation_proto.formats.tools import ArgumentKinds, Quote, Tags

LONG = "1234567890" * 50
# Strings and literals are written alike in one, and keys have no quotes in the other.
XML = Tags("</f>", "<p=", "<p=", "</f>", ">", (Quote("", "</p>"),), literal_closing="</p>")
BARE = Tags("{}", "{", ",", "}", ":", (Quote("<q>", "<q>"),))


@pytest.mark.parametrize(
    ("tags", "notation", "text", "arguments"),
    [
        (XML, "spaced", f"<p=k{LONG}>{LONG}</p></f>", {f"k{LONG}": int(LONG)}),
        (XML, "spaced", f"<p=k>{LONG}x</p></f>", {"k": f"{LONG}x"}),
        (XML, "spaced", f'<p=k>{{"{LONG}": [{LONG}]}}</p></f>', {"k": {LONG: [int(LONG)]}}),
        (BARE, "bare", f"{{k:{{k{LONG}:-{LONG}}}}}", {"k": {f"k{LONG}": -int(LONG)}}),
    ],
    ids=["key and number", "string", "nested", "bare"],
)
@pytest.mark.parametrize("size", [1, 3])
def test_a_long_key_or_number_is_not_read_again_for_each_piece(tags, notation, text, arguments, size):
    reader, written, unread = TaggedReader(tags, notation, ArgumentKinds()), "", 0
    for start in range(0, len(text), size):
        piece, rest = reader.push(text[start : start + size])
        written, unread = written + piece, unread + len(reader._unread)
    assert rest == "" and json.loads(written) == arguments
    assert unread < 20 * len(text)
