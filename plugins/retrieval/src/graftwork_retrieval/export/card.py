"""An export's model card."""

from __future__ import annotations

import json

from graftwork import Run


def model_card(run: Run, width: int) -> str:
    """The card states only what the run measured. The path of a local base model is left out, for privacy."""
    manifest = run.manifest()
    base = manifest["base"]
    hub_name = base["name"] if base.get("revision") else None
    base_line = f"base_model: {json.dumps(hub_name)}\n" if hub_name else ""
    measured = next((line for line in run.metrics() if line["split"] == "val" and line["step"] == run.step), {})
    rows = "".join(f"| {name} | {value:.4f} |\n" for name, value in measured.items() if "@" in name)
    if "made_up_" in rows:
        rows += "\nThose marked `made_up_` are on synthetic queries, and say little about real ones.\n"
    results = f"| metric | value |\n|---|---|\n{rows}" if rows else "This checkpoint was not evaluated.\n"
    return f"""\
---
library_name: sentence-transformers
pipeline_tag: sentence-similarity
{base_line}---
# A retrieval model

{_training(run, hub_name)} Its embeddings have {width} dimensions.

```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("PATH")
scores = model.similarity(model.encode_query(["a question"]), model.encode_document(["a passage"]))
```

## Validation

Measured on the {manifest["data"]["examples"].get("val", 0)} validation queries that also chose this checkpoint.

{results}"""


def _training(run: Run, hub_name: str | None) -> str:
    manifest = run.manifest()
    settings = manifest["settings"]
    origin = f"`{hub_name}`" if hub_name else "a local model"
    if "step" in manifest["base"]:
        origin = f"a fine-tuned copy of {origin}"
    if settings["task"]["name"] == "static":
        return f"Static embeddings, distilled with graftwork from {origin} in {run.step:,} steps."
    if run.step == 0:
        return f"These are the weights of {origin}: training with graftwork did not improve on them."
    examples = manifest["data"]["examples"]["train"]
    pairs = min(examples, settings["train"].get("max_examples") or examples, run.step * settings["train"]["batch_size"])
    synthetic = run.task.assets.get("queries", {}).get("made_up")
    kind = "pairs"
    if synthetic:
        kind = "synthetic queries" if synthetic == examples else "real and synthetic queries"
    sentences = [f"Fine-tuned with graftwork from {origin}, for {run.step:,} steps on {pairs:,} {kind}."]
    if settings["adapter"]:
        sentences.append("Its adapter is merged.")
    if share := settings["train"].get("keep_base"):
        sentences.append(f"Its weights are {share:.0%} the base model's, and {1 - share:.0%} the fine-tuned ones.")
    return " ".join(sentences)
