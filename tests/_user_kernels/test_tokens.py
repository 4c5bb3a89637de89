"""The tokeniser behind the translation of users' kernels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmps._user_kernels.tokens import TokenizedSource

PIECES = [*"ab1.e+-<>=(){}[];#\"'\\ \n", "//", "/*", "*/", "define", "\\\n", "é"]


def words(text):
    return [word for word in TokenizedSource(text).code.words if word]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_comes_back_unchanged(text):
    assert str(TokenizedSource(text)) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a<<=1e-5f+.5", "a <<= 1e-5f + .5"),
        ("p->x::y&&z", "p -> x :: y && z"),
        ("1'000u+'\\''", "1'000u + '\\''"),
        ("a/*b\n*/c//d\\\ne\nf", "a c f"),
        ('f("//",x)', 'f ( "//" , x )'),
        ("A<B<c>>d", "A < B < c > > d"),
    ],
)
def test_tokens(text, expected):
    assert words(text) == expected.split()


def test_directives_are_apart_from_the_code():
    text = TokenizedSource("a\n  #define F(x) x + \\\n 1\n#define G (y)\nb # c")
    assert words(str(text)) == ["a", "b", "#", "c"]
    assert [(name, body.words) for name, body in text.macros] == [
        ("F", ["x", "+", "1"]),
        ("G", ["(", "y", ")"]),
    ]


def test_brackets():
    code = TokenizedSource("f(a[1], {b}); g = h;").code
    assert code.is_balanced and code[code.after(1)] == ";"
    assert [code[code.parent[i]] for i in (2, 4, 8)] == ["(", "[", "{"]
    assert code[code.statement_start(code.words.index("h"))] == "g"
    assert not any(TokenizedSource(text).code.is_balanced for text in ["(", "(]", "())"])


@pytest.mark.parametrize(
    ("text", "following"), [("f<a<b>, (c > d)>(x)", "("), ("i < n && j > 0", "<"), ("i < n;", "<")]
)
def test_template_arguments_are_told_from_comparisons(text, following):
    code = TokenizedSource(text).code
    assert code[code.after_template_arguments(1)] == following


def test_an_edit_keeps_comments_and_lines():
    text = TokenizedSource("a /* one */ +\n b")
    text.code.tokens[0].prepend("(")
    text.code.tokens[2].append(")")
    assert str(text) == "(a /* one */ +\n b)"
