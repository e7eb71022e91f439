"""An export's model card."""

from __future__ import annotations

import json
import math

from graftwork import Run


def model_card(run: Run, width: int) -> str:
    """States only what the run measured. A local base model's path stays private."""
    manifest = run.manifest()
    base = manifest["base"]
    hub_name = base["name"] if base.get("revision") else None
    measured = next((line for line in run.metrics() if line["split"] == "val" and line["step"] == run.step), {})
    table = [f"| {name} | {value:.4f} |" for name, value in measured.items() if "@" in name]
    if any("made_up_" in name for name in measured):
        table += ["", "Those marked `made_up_` are on synthetic queries, and say little about real ones."]
    examples = manifest["data"]["examples"]
    results = ["| metric | value |", "|---|---|", *table] if table else ["This checkpoint was not evaluated."]
    return "\n".join(
        [
            "---",
            "library_name: sentence-transformers",
            "pipeline_tag: sentence-similarity",
            *([f"base_model: {json.dumps(hub_name)}"] if hub_name else []),
            "---",
            "# A retrieval model",
            "",
            f"{_training(run, hub_name)} Its embeddings have {width} dimensions.",
            "",
            "```python",
            "from sentence_transformers import SentenceTransformer",
            "",
            'model = SentenceTransformer("PATH")',
            'scores = model.similarity(model.encode_query(["a question"]), model.encode_document(["a passage"]))',
            "```",
            "",
            "## Validation",
            "",
            f"Measured on the {examples.get('val', 0)} validation queries that also chose this checkpoint.",
            "",
            *results,
            "",
        ]
    )


def _training(run: Run, hub_name: str | None) -> str:
    manifest = run.manifest()
    settings, origin = manifest["settings"], f"`{hub_name}`" if hub_name else "a local model"
    if "step" in manifest["base"]:
        origin = f"a fine-tuned copy of {origin}"
    if settings["task"]["name"] == "static":
        return f"Static embeddings, distilled with graftwork from {origin} in {run.step:,} steps."
    if run.step == 0:
        return f"These are the weights of {origin}: training with graftwork did not improve on them."
    available = min(manifest["data"]["examples"]["train"], settings["train"].get("max_examples") or math.inf)
    pairs = min(available, run.step * settings["train"]["batch_size"])
    made_up = run.task.assets.get("queries", {}).get("made_up")
    kind = "pairs"
    if made_up:
        kind = "synthetic queries" if made_up == manifest["data"]["examples"]["train"] else "real and synthetic queries"
    sentences = [f"Fine-tuned with graftwork from {origin}, for {run.step:,} steps on {pairs:,} {kind}."]
    if settings["adapter"]:
        sentences.append("Its adapter is merged.")
    if share := settings["train"].get("keep_base"):
        sentences.append(f"Its weights are {share:.0%} the base model's, and {1 - share:.0%} the fine-tuned ones.")
    return " ".join(sentences)
