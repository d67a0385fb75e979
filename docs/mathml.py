"""A MkDocs hook that turns LaTeX into MathML, so that the manual's maths needs no script."""

import html
import re

from latex2mathml.converter import convert

_MATHS = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(page_html: str, **_: object) -> str:
    def rendered(match: re.Match[str]) -> str:
        display = "block" if match[1] == "div" else "inline"
        maths = convert(html.unescape(match[2]), display=display)
        return f"<p>{maths}</p>" if display == "block" else maths

    return _MATHS.sub(rendered, page_html)
