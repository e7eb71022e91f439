"""A tiny Piper voice that hums a tone for each symbol."""

import json

import onnx
import onnx.parser

HUM = """
<ir_version: 8, opset_import: ["" : 15]>
hum (int64[1, T] input, int64[1] input_lengths, float[3] scales) => (float[1, N] output)
<float first = {0.0}, float last = {8.0}, float step = {0.02}, int64[1] axis = {2}, int64[2] flat = {1, -1}> {
    ids = Cast<to = 1>(input)
    columns = Unsqueeze(ids, axis)
    times = Range(first, last, step)
    angles = Mul(columns, times)
    tones = Sin(angles)
    output = Reshape(tones, flat)
}"""


def write_teacher(folder):
    """Returns the settings that name the voice and its text."""
    onnx.save(onnx.parser.parse_model(HUM), folder / "hum.onnx")
    ids = {symbol: [row] for row, symbol in enumerate("_^$ .Babcdez")}
    config = {"audio": {"sample_rate": 8000}, "espeak": {"voice": "en"}, "phoneme_type": "text", "phoneme_id_map": ids}
    (folder / "hum.onnx.json").write_text(json.dumps(config))
    (folder / "text.txt").write_text(" ".join(f"Bad {'z' * count}." for count in range(1, 13)))
    return {"task.teacher": str(folder / "hum.onnx"), "task.teacher_text": str(folder / "text.txt")}
