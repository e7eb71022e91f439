"""Small inputs that once took minutes or gigabytes. They run in one process, under caps on time and memory."""

import resource
import subprocess
import sys

PROGRAM = """
from pathlib import Path

import numpy as np
import soundfile

from graftwork import Source, UserError
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.cutting.cutter import _read_text
from graftwork_audio.cutting.recording import Span
from graftwork_audio.cutting.subtitles import Cue, clips_of_cues, read_cues
from graftwork_audio.cutting.transcript import Transcript

def refusal(path, content=None, **wanted):
    if content:
        Path(path).write_text(content)
    source = Source(path)
    try:
        list(read_corpus(source, CorpusSettings(), **wanted))
        source.raise_problems()
    except UserError as error:
        return str(error)

cues = [Cue(Span(n, n + 1), "on", "", False) for n in range(100_000)]
(clip,) = clips_of_cues(cues, [Span(0, 100_000)], 12)
assert clip.span == (0, 100_000) and len(clip.text) == 299_999

Path("a.vtt").write_text("00:01.000 --> 00:02.000\\n<v" + " " * 300_000 + "hi")
assert read_cues(Path("a.vtt"))[0].text == "<v hi"
assert Transcript("Hello" + "-" * 300_000 + "you " + "." * 300_000 + "_ there", "en").has("hello you there")

with open("book.txt", "wb") as file:
    file.truncate(2**33)
try:
    _read_text(Path("book.txt"))
except UserError as error:
    assert "larger than 20 MB" in str(error)
else:
    raise AssertionError("the transcript was read")

nested = Path("nested", *["train"] * 40)
nested.mkdir(parents=True)
(nested / "notes.md").touch()
assert "no metadata.csv" in refusal("nested")
assert "3,001 columns" in refusal("wide.txt", "a.wav" + "".join(f"|word {n}" for n in range(3000)))
assert "no audio file" in refusal("digits.txt", "a.wav|" + "1" * 300_000 + "+|Hello there.\\nb.wav|2|Hello again.")

np.save("codes.npy", np.empty((10**10, 0), int))
assert "one array of integers" in refusal("codes.jsonl", '{"text": "Hi.", "codes": "codes.npy"}', codes=True)
with soundfile.SoundFile("silence.flac", "w", 384_000, 8) as file:
    for _ in range(21):
        file.write(np.zeros((384_000, 8), np.int16))
assert "over 64,000,000 samples" in refusal("list.txt", "silence.flac|Hello.")
"""


def test_cost_is_linear_or_the_input_is_refused(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))

    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, preexec_fn=limit, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
