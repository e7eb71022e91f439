"""What is read from a folder of documents: all that a reader sees, nothing else, and at a bounded cost."""

import json
import resource
import subprocess
import sys
import zlib

import pyarrow
import pyarrow.parquet
import pytest
from documents import docx, paragraph, pdf, run

import graftwork
from graftwork import Source
from graftwork_retrieval.data.passages import read_passages


def texts(path, **options):
    source = Source(path, **options)
    found = [" ".join(passage.text.split()) for passage in read_passages(source, None)]
    source.raise_problems()
    return found


@pytest.mark.parametrize(
    "hidden",
    [
        "<!-- SECRET -->",
        "<p hidden>SECRET</p>",
        '<p style="display: none">SECRET</p>',
        '<p style="VISIBILITY:hidden">SECRET</p>',
        '<p style="font-size:0">SECRET</p>',
        '<p style="color:#fff">SECRET</p>',
        '<p style="position:absolute;left:-9999px">SECRET</p>',
        '<style>.draft p { display: none }</style><div class="draft"><p>SECRET</p></div>',
        "<template><p>SECRET</p></template>",
        "<script>SECRET</script>",
        '<input type="hidden" value="SECRET">',
        '<div style="display:none">\n\nSECRET\n\n</div>',
    ],
)
@pytest.mark.parametrize("suffix", ["html", "md"])
def test_markup_that_a_browser_hides_is_left_out(hidden, suffix, write):
    assert texts(write(f"docs/a.{suffix}", f"<p>Before.</p>\n\n{hidden}\n\n<p>After.</p>").parent) == ["Before. After."]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.md", "Tea <!-- SECRET --> at five.\n\n[//]: # (SECRET)", "Tea at five."),
        ("a.md", "```html\n<!-- shown -->\n```", "```html <!-- shown --> ```"),
        ("a.md", "Use `<!-- x -->` and List<String>.", "Use `<!-- x -->` and List<String>."),
        ("a.md", "Tea ![](data:image/png;base64,AAAA) at five.", "Tea at five."),
        ("a.mdx", "import Tabs from './Tabs'\n\nTea {/* SECRET */}at five.", "Tea at five."),
        ("a.rst", "Tea.\n\n.. SECRET\n   SECRET\n\nAt five.", "Tea. At five."),
        ("a.html", "<nav>Home</nav><main><p>One<p>10<sup>4</sup></main><footer>Imprint</footer>", "One 10^4"),
        ("a.html", '<body style="background:#000"><p style="color:#fff">Tea.</p>', "Tea."),
        ("a.html", "<table><tr><td rowspan=2>A<td>1<tr><td>2</table>", "| A | 1 | | | 2 |"),
    ],
)
def test_only_the_visible_text_of_a_page_is_read(name, content, expected, write):
    assert texts(write(f"docs/{name}", content).parent) == [expected]


def test_hidden_deleted_and_white_word_text_is_left_out(tmp_path):
    styles = '<w:style w:type="character" w:styleId="Note"><w:rPr><w:vanish/></w:rPr></w:style>'
    hidden = [
        run("SECRET", "<w:vanish/>"),
        run("SECRET", '<w:rStyle w:val="Note"/>'),
        run("SECRET", '<w:color w:val="FFFFFF"/>'),
        '<w:del w:id="1"><w:r><w:delText>SECRET</w:delText></w:r></w:del>',
    ]
    docx(tmp_path / "a.docx", paragraph(run("Tea "), *hidden, run("at five.", '<w:vanish w:val="0"/>')), styles=styles)
    assert texts(tmp_path) == ["Tea at five."]


def test_pdf_text_without_ink_or_outside_the_page_is_left_out(tmp_path):
    lines = [
        b"BT /F 12 Tf 10 150 Td (Tea at five.) Tj ET",
        b"q BT 3 Tr /F 12 Tf 10 120 Td (SECRET) Tj ET Q",
        b"q 1 g BT /F 12 Tf 10 90 Td (SECRET) Tj ET Q",
        b"BT /F 12 Tf 900 60 Td (SECRET) Tj ET",
    ]
    pdf(tmp_path / "a.pdf", b"\n".join(lines))
    assert texts(tmp_path) == ["Tea at five."]


@pytest.mark.parametrize(
    ("name", "content", "extra"),
    [
        ("faq.parquet", None, ["A row."]),
        ("documents.csv", "id,text\n1,A row.\n", ["A row."]),
        ("sub/index.json", '{"pages": 2}', []),
        ("sub/run.json", '{"command": "make"}', []),
        ("docs.json", '{"theme": "dark"}', []),
        ("dev-settings.json", '{"port": 80}', []),
        ("questions.csv", "number,topic\n1,tea\n", []),
    ],
)
def test_no_files_name_or_type_hides_the_documents(name, content, extra, write):
    write("docs/sub/b.md", "Second.")
    folder = write("docs/a.md", "First.").parent
    if content is None:
        pyarrow.parquet.write_table(pyarrow.table({"text": ["A row."]}), folder / name)
    else:
        write(f"docs/{name}", content)
    assert sorted(texts(folder)) == sorted(["First.", "Second.", *extra])
    assert graftwork.check("retrieval", folder, data_only=True)["examples"]["total"] == 8 * (2 + len(extra))


def test_links_that_leave_and_system_folders_are_skipped_and_named(write, tmp_path, capsys):
    folder = write("docs/a.md", "Tea.").parent
    write("docs/node_modules/left-pad/README.md", "SECRET")
    write("docs/$RECYCLE.BIN/old.md", "SECRET")
    (folder / "notes.txt").symlink_to(write("private/.env", "Outside."))
    for name in "bcdefghijklm":
        (folder / name).mkdir()
        (folder / name / "back").symlink_to(folder)
    assert texts(folder) == ["Tea."]
    said = capsys.readouterr().err
    assert all(name in said for name in ("notes.txt", "node_modules", "$RECYCLE.BIN"))
    assert texts(folder, follow_links=True) == ["Tea.", "Outside."]


READ_EACH = """
import json, sys
from pathlib import Path
from graftwork import Source
from graftwork_retrieval.data.passages import read_passages

source = Source(sys.argv[1])
list(read_passages(source, None))
print(json.dumps({Path(problem.place).name: problem.cause for problem in source.problems}))
"""


def test_small_files_that_expand_are_refused_under_a_cap_on_memory_and_time(write):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    folder = write("docs/aliases.md", f"---\na0: &a0 x\n{aliases}---\nTea.").parent
    docx(folder / "zipped.docx", paragraph(run("a" * 60_000_000)))
    write("docs/spans.html", "<table>" + "<tr><td colspan=1000 rowspan=60000>x" * 2000)
    packed = zlib.compress(b"BT /F 1 Tf 9 9 Td (a) Tj ET\n" * 5_000_000)
    pdf(folder / "zipped.pdf", packed)
    content = (folder / "zipped.pdf").read_bytes()
    (folder / "zipped.pdf").write_bytes(content.replace(b"<</Length", b"<</Filter/FlateDecode/Length", 1))

    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    result = subprocess.run([sys.executable, "-c", READ_EACH, folder], preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    problems = json.loads(result.stdout)
    assert "100,000 characters" in problems["aliases.md"]
    assert "unpacks to 60 MB" in problems["zipped.docx"]
    assert "colspan and rowspan" in problems["spans.html"]
    assert "limit of" in problems["zipped.pdf"]
