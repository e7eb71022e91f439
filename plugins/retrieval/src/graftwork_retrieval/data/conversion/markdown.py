"""Markdown and MDX. The text stays as it is written, except for the parts that a rendered page does not show."""

from __future__ import annotations

import itertools
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork import Record, Source, UserError
from graftwork_retrieval.data.conversion.html import VERBATIM, visible_markdown
from graftwork_retrieval.data.conversion.sections import Heading, Section, by_heading

if TYPE_CHECKING:
    from markdown_it.token import Token

MAX_FRONT_MATTER = 100_000
"""The limit in characters, both as written and with YAML's aliases expanded."""
_MAX_DOTS = 500
"""The limit for one line of TOML, because tomllib's memory use is quadratic in the parts of a key such as `a.b.c`."""

_FRONT_MATTER = re.compile(r"\s*+(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_MDX_CODE = re.compile(
    r"""(?P<shown> ^[ >]*+(?P<fence>```++|~~~++) .*? (?:(?P=fence)|\Z) | `[^`\n]*+` )
      | \{/\* .*? (?:\*/\}|\Z)
      | ^(?: import[ ] (?:[{*"']|\w++(?:,|[ ]from[ ])) | export[ ] (?:[{*]|const|let|var|default|function|class|async) )
        .*? (?=\n\n(?![\s})\]])|\Z)""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
"""MDX's comments, imports and exports. Code examples are matched first, so that they are kept."""
_WITHOUT_END_TAG = {"br", "hr", "wbr", "p", "li", "tr", "td", "th"}


def read_markdown(source: Source, path: Path) -> Iterator[Section]:
    fields, text = _split_front_matter(source, path)
    title = fields.pop("title") if isinstance(fields.get("title"), str) else ""
    if path.suffix.lower() == ".mdx":
        text = _MDX_CODE.sub(lambda match: match["shown"] or "", text)
    return by_heading([Heading(0, title), *_split_at_headings(_visible(text))], fields)


def _split_at_headings(text: str) -> Iterator[str | Heading]:
    from markdown_it import MarkdownIt

    lines = text.split("\n")
    start = 0
    for token, content in itertools.pairwise(MarkdownIt().disable("inline").parse(text)):
        if token.type == "heading_open" and token.level == 0 and token.map:
            yield "\n".join(lines[start : token.map[0]])
            yield Heading(int(token.tag[1]), content.content)
            start = token.map[1]
    yield "\n".join(lines[start:])


def _split_front_matter(source: Source, path: Path) -> tuple[dict[str, Any], str]:
    import yaml

    text = source.text(path)
    front = _FRONT_MATTER.match(text)
    if not front or not re.search(r"^[^\s:=#][^\n:=]*+[:=]", front[2], re.MULTILINE):  # it may be a horizontal rule
        return {}, text
    _check_size(len(front[2]))
    if front[1] == "+++" and any(line.count(".") > _MAX_DOTS for line in front[2].split("\n")):
        raise UserError(f"a line of its front matter has over {_MAX_DOTS} dots, which is the limit. Shorten it.")
    try:
        # YAML's BaseLoader leaves every value as text.
        values = yaml.load(front[2], yaml.BaseLoader) if front[1] == "---" else tomllib.loads(front[2])
    except (yaml.YAMLError, ValueError):
        values = None
    if not isinstance(values, dict):
        source.warn(f"{path}:1: its front matter is not valid YAML or TOML, so it is read as text.")
        return {}, text
    size = 0
    for piece in json.JSONEncoder(ensure_ascii=False, default=str).iterencode(values):  # expands aliases lazily
        size += len(piece)
        _check_size(size)
    return dict(Record(json.loads(json.dumps(values, default=str)))), text[front.end() :]


def _check_size(characters: int) -> None:
    if characters > MAX_FRONT_MATTER:
        raise UserError(
            f"its front matter has over {MAX_FRONT_MATTER:,} characters once aliases are expanded. Shorten it."
        )


def _visible(text: str) -> str:
    """Render the blocks that hold HTML, images or link definitions, and remove what a browser would hide.

    The other blocks pass through the same page unchanged, because a hidden element may enclose them.
    """
    from markdown_it import MarkdownIt

    class AnyAddress(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return True  # otherwise, an embedded SVG picture would be read as text

    if not re.search(r"<|!\[|\]:|\]\(data:", text):
        return text
    parser = AnyAddress(options_update={"inline_definitions": True, "breaks": True, "maxNesting": 100})
    for kind in ("definition", "image", "link_open", "link_close"):
        parser.add_render_rule(kind, lambda *_: "")
    tokens = parser.parse(text)
    _keep_placeholders(tokens, text)
    lines = text.split("\n")
    done = 0
    page = []
    for block in _top_level_blocks(tokens):
        if block[0].map and any(map(_may_hide_text, block)):
            start, end = block[0].map
            page += [_verbatim(lines[done:start]), parser.renderer.render(block, parser.options, {})]
            done = end
    return visible_markdown("".join([*page, _verbatim(lines[done:])])) if page else text


def _keep_placeholders(tokens: list[Token], text: str) -> None:
    """A tag that is never closed, as in `List<String>` or `git clone <url>`, is meant as text."""
    real = {name.lower() for name in re.findall(r"</([\w.-]+)", text)} | _WITHOUT_END_TAG
    for token in (part for block in tokens for part in block.children or [block] if part.type.startswith("html")):
        tag = re.fullmatch(r"<([\w-]++)[\w -]*>\s*", token.content)
        if tag and tag[1].lower() not in real and " hidden" not in token.content:
            token.type = "text"


def _top_level_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, start=1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _may_hide_text(token: Token) -> bool:
    if token.type == "definition":
        return not token.meta["label"].startswith("^")  # a one-word footnote parses as a link definition
    parts = token.children or [token]
    embeds_a_file = any(str(part.attrGet("href")).startswith("data:") for part in parts)
    return embeds_a_file or any(part.type in ("html_block", "html_inline", "image") for part in parts)


def _verbatim(lines: list[str]) -> str:
    # `>` stays, because `-->` may end a comment that an earlier block began.
    text = "\n".join(lines).strip("\n").replace("&", "&amp;").replace("<", "&lt;")
    return f"<div><{VERBATIM}>{text}</{VERBATIM}></div>" if text else ""
