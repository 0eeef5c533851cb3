from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sft_core import markdown

PARSER = MarkdownIt().enable("table")
texts = st.lists(
    st.sampled_from(["`", "```", "<think>", "|", "**", "\n", "[a](b)", "x"]), min_size=1
).map("".join)


@given(texts)
def test_fenced_text_stays_text(text):
    [block] = PARSER.parse(markdown.fenced(text))

    assert (block.type, block.content) == ("fence", text + "\n")


@given(texts.filter(str.strip))
def test_text_in_a_table_stays_text(text):
    _, cell = (
        t
        for t in PARSER.parse(markdown.table(["h"], [[markdown.code(text)]]))
        if t.type == "inline"
    )
    [span] = cell.children

    assert (span.type, span.content.split()) == ("code_inline", text.split())
