import random
import re

import pytest
import regex
from grammar_helpers import BYTES, accepts, allowed, build, smollm2, texts, walks

from text_generation_server.grammar import Grammar, GrammarError
from text_generation_server.grammar._engines.llguidance_syntax import write
from text_generation_server.grammar._engines.outlines import build_table, plan_table
from text_generation_server.grammar._ir.grammar_ir import GrammarIR
from text_generation_server.grammar._regex.lowering import range_budget, whole_match


def both_engines(pattern, vocabulary=BYTES):
    expr, tokens = whole_match(pattern, range_budget()), vocabulary._tokens
    starts = (
        build_table(plan_table(expr, tokens), tokens),
        vocabulary._llguidance.compile(write(GrammarIR.regular(expr))),
    )
    return [Grammar(tokens, start, None, None, lists_forced=True) for start in starts]


def random_pattern(rng: random.Random, depth: int = 3) -> str:
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(["a", "b", "c", "ab", "[ab]", "[b-c]", ""])
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "{2}", "{,2}", "{1,}", "*?", "{0}"])
    return rng.choice([left + right, f"({left}|{right})", f"(?:{left}){count}"])


def test_both_engines_accept_what_re_accepts_with_the_same_masks():
    rng = random.Random(0)
    for pattern in [
        "a|ab",
        "(a|ab)(c|bc)?",
        "a*?",
        r"(^a|b)+\b",
        "a[ab]{20}|",
        *(random_pattern(rng) for _ in range(100)),
    ]:
        table, lexer = both_engines(pattern)
        for text in texts("abc", 4):
            assert accepts(table, text) == accepts(lexer, text) == bool(re.fullmatch(pattern, text)), pattern
        first, second = table.matcher(), lexer.matcher()
        for _ in range(8):
            assert allowed(first) == allowed(second), pattern
            assert first.forced_tokens() == second.forced_tokens(), pattern
            token = rng.choice(allowed(first))
            assert first.accept_tokens([token]) and second.accept_tokens([token])


@pytest.mark.parametrize("pattern", [r"\d{4}-\d\d", "(yes|no|yesterday)!?", "🦔|鱻ñ"])
def test_both_engines_give_the_same_masks_for_a_real_vocabulary(pattern):
    rng, vocabulary = random.Random(0), smollm2()
    first, second = (grammar.matcher() for grammar in both_engines(pattern, vocabulary))
    while not first.is_terminated():
        mask = allowed(first, vocabulary)
        assert mask == allowed(second, vocabulary)
        token = rng.choice(mask)
        assert first.accept_tokens([token]) and second.accept_tokens([token])


@pytest.mark.parametrize("pattern", ["[ab]*a[ab]{20}", "a{1000}", "[ -~]{20}", r"\w", r"a\x04|b"])
def test_a_large_or_incomplete_table_is_never_built(pattern):
    assert plan_table(whole_match(pattern, range_budget()), smollm2()._tokens) is None


@pytest.mark.parametrize(
    "pattern",
    [
        *("^a$|^b", r"\A(a|b$)\Z", "(^a)?b", "(?m)^a$", "a.", "(?s)a.", "(?i)a(?-i:b)", "(?i:a)b"),
        *("[]a]", "[^]a]", "[a-]", "[-a]", "[a&&b]", "[a~~b]", "[[a]]", r"[a\-b]", r"[\b]", "[a-b-]"),
        *("a{", "a{}", "a{,}", "a{,1}b", "a{ 1}", "}", "]", r"\<a", r"\ ", r"\141\x62", r"\u0061\0?"),
        *(r"[\1-\12]", r"[\55\141\08]", r"[a\uD800-\uDBFF\uDC00-\uDFFF]", r"[^\uD800-\uDBFF\uDC00-\uDFFF]"),
        *("(?x) a b # c", r"(?x)a\ [ ]", "(?x)a *", "a(?#c)*", r"\N{LATIN SMALL LETTER A}", "(?P<x>a)|"),
        *("a*+a|b", "a?+b", "[ab]{1,2}+", "a{,1}+a", "a++b?"),
        *(r"\w\W", r"[^\w-]", r"\s\S", "/a/", r"\/", 'a"\n'),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_syntax_is_read_as_python_reads_it(pattern):
    grammar = build("regex", pattern)
    for text in [*texts("abA-&~[]{}<é \n\b/", 2), "a{}", "a{ 1}", "a  ", "/a/", 'a"\n']:
        assert accepts(grammar, text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\d", r"\D", r"[^\d]", r"[^\D]", r"\s", r"\S", r"\w", r"\W", r"[^\W\d]", r"(?a)\w", r"(?a)\W"),
        *("(?i)[^k]", "(?i)[^a-z]", "(?i)[^σßµ]", "(?i)[à-ǆ]", "(?i)[ıſς]", "(?ai)[ék]", "(?ai)[^ék]"),
    ],
)
def test_a_class_never_allows_a_character_that_re_rejects(pattern):
    grammar = build("regex", pattern)
    chars = [*map(chr, range(0x680)), *"ẞ\u1fbe\u2028\u212a\u212b\u3000\ufeff７𝟘🦔"]
    taken = {char for char in chars if accepts(grammar, char)}
    valid = {char for char in chars if re.fullmatch(pattern, char)}
    assert taken and taken <= valid
    assert {char for char in valid if "!" <= char <= "~"} - taken <= set("iIsS")


@pytest.mark.parametrize(
    "name",
    [
        "alnum",
        "alpha",
        "ascii",
        "blank",
        "cntrl",
        "digit",
        "graph",
        "lower",
        "print",
        "punct",
        "space",
        "upper",
        "word",
        "xdigit",
    ],
)
def test_posix_classes_are_ascii(name):
    members = {char for char in map(chr, range(128)) if regex.fullmatch(f"[[:{name}:]]", char, regex.ASCII)}
    chars = {*map(chr, range(128)), *"é٣\u3000"}
    for pattern, expected in [
        ("[[:%s:]]", members),
        ("[[:^%s:]]", chars - members),
        ("[^é[:%s:]]", chars - members - {"é"}),
    ]:
        grammar = build("regex", pattern % name)
        assert {char for char in chars if accepts(grammar, char)} == expected, pattern


def test_digits_are_ascii_and_words_are_not():
    assert not accepts(build("regex", r"\d"), "٣") and accepts(build("regex", r"(?u)\d"), "٣")
    assert accepts(build("regex", r"\w+"), "größe") and not accepts(build("regex", r"(?a)\w+"), "größe")
    assert not accepts(build("regex", "(?i)select"), "ſelect")


def test_javascript_names_and_unicode_categories():
    grammar = build("regex", r"(?<word>\p{Lu}\P{Lu}+)")
    assert accepts(grammar, "Été") and not accepts(grammar, "ÉTÉ")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\p{Script=Greek}\p{sc=Han}\p{Letter}\pN", "λ鱻é7", "l鱻é7"),
        (r"\u{1F994}\x{41}", "🦔A", "u"),
        (r"\ud83e\udd94+", "🦔🦔", "🦗"),
        (r"[\uD83E\uDD94-\uD83E\uDD97]", "🦗", "🦘"),
        (r"[\uD800-\uDBFF][\uDC00-\uDFFF]\uD83E[\uDD94-\uDD97]", "𝟘🦗", "é🦗"),
        (r"[\w-.]+[+-\d]", "a-.-", "a,,"),
        ("a[^]*b", "a\n]b", "a"),
        ("a|[]", "a", ""),
        (r"\cJ\/", "\n/", "J/"),
        ("^(?i)ab", "aB", "b"),
        ("^(^a$|^(b)$)$", "b", "ab"),
    ],
)
def test_what_python_can_not_read_is_read_as_javascript(pattern, good, bad):
    grammar = build("regex", pattern)
    assert accepts(grammar, good) and not accepts(grammar, bad)


@pytest.mark.parametrize(
    "pattern", ["[🦔-🦗]{2,3} (鱻|龘)(ñ|ß)", "[ -~]{60,120}", r"\w{1,9}@\S{2}\.(com|org)", r"(?i)[^a-y]{3}\D"]
)
def test_outputs_of_a_real_vocabulary_match(pattern):
    for text in walks(build("regex", pattern, smollm2()), smollm2(), count=5):
        assert re.fullmatch(pattern, text)


def test_large_counts_are_exact():
    grammar = build("regex", "a{3000,2000000000}")
    assert accepts(grammar, "a" * 3000) and not accepts(grammar, "a" * 2999)


def test_a_pattern_can_not_inject_engine_syntax():
    text = 'a/ | %json {} <tool>\nstart: "b"'
    grammar = build("regex", re.escape(text) + "x{0,99}")
    assert accepts(grammar, text) and not accepts(grammar, "a")


@pytest.mark.parametrize(
    ("pattern", "mentions"),
    [
        (r"(a+)\1", "group 1, which can match over 1000 texts"),
        (r"(\w)\1", "small class"),
        (r"(\d\d)(\d\d)\1\2", "together"),
        (r"(a\1)", "no group '1' ends before"),
        ("(?P=x)(?P<x>a)", "no group 'x' ends before"),
        (r"(?=(a|ab))\1", "in a look-around"),
        (r"((a)|b)+\2", "last turn"),
        ("(a)?(?(1)b|c|d)", "two branches"),
        ("(?=.*a)b+", "matches no text"),
        ("(a(?=.{20}b)|b+)*", "too complex; simplify it, or lower its counts"),
        ("[^]*[a-z]", "JavaScript"),
        ("(?>a)", "atomic"),
        ("(ab)*+", "possessive"),
        ("a^b", "matches no text"),
        ("[[:letter:]]", "unknown POSIX class"),
        ("a(?i)", "flags"),
        ("(a", r"missing '\)'"),
        ("a)", "unbalanced"),
        ("[a", "missing ']'"),
        ("a**", "nothing to repeat"),
        ("[b-a]", "range"),
        ("a{2,1}", "minimum"),
        ("a{" + "9" * 5000 + "}", "at most"),
        ("(a{1000}){1000}", "demands"),
        (r"\q", "bad escape"),
        (r"[\400]", "bad escape"),
        (r"\ud83e", "surrogate"),
        (r"\p{Elvish}", "unknown Unicode property"),
        (r"a[^\s\S]", "matches no text"),
        (r"\w" * 1000, "ranges"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_refused_is_named(pattern, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("regex", pattern)


@pytest.mark.parametrize("pattern", ["[[:Alpha:]]", "[[:<:]]a"])
def test_what_looks_like_a_posix_class_is_not_read_as_its_letters(pattern):
    with pytest.raises(GrammarError, match="unknown POSIX class"):
        build("regex", pattern)
