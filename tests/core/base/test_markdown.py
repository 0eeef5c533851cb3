import re
from html import unescape

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sft_core.base import markdown

PARSER = MarkdownIt().enable("table")
texts = st.lists(
    st.sampled_from(["`", "```", "<think>", "|", "\\", "**", "\n", "[a](b)", "x"]), min_size=1
).map("".join)


@given(texts)
def test_fenced_text_stays_text(text):
    [block] = PARSER.parse(markdown.fenced(text))

    assert (block.type, block.content) == ("fence", text + "\n")


@given(texts.filter(str.strip))
@example(r"x\|y")
def test_text_in_a_table_stays_text(text):
    table = markdown.table(["h"], [[markdown.code(text)]])
    [shown] = re.findall("<td><code>([^<]*)</code></td>", PARSER.render(table))

    assert unescape(shown).split() == text.split()
    # The UI's parser differs from this one: to it, two backslashes do not escape a bar.
    assert re.sub(r"\\[\\|]", "", table.splitlines()[-1]).count("|") == 2
