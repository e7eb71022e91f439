"""Direct preference optimization: move a chat model towards chosen answers, and away from rejected ones."""

import json

import torch.nn.functional as F

from graftwork import Example, Problem, Sample, Sum, UserError, setting
from graftwork_hf import CausalLMTask, ChatTemplate, TokenBatch

SIDES = ("chosen", "rejected")


class Dpo(CausalLMTask):
    class Settings(CausalLMTask.Settings):
        beta: float = setting(0.1, "Higher keeps the model closer to the one it started from.", gt=0)

    bases = ("chat",)
    formats = "Rows with prompt, chosen and rejected, each a text or messages. Whole conversations need no prompt."
    defaults = {
        "adapter": "lora",
        "task.dropout": 0,  # it would be noise in the difference from the reference
        "optimizer.lr": 1e-6,
        "train.batch_size": 8,
        "train.micro_batch_size": "auto",
    }
    adapter_defaults = {"optimizer.lr": 5e-5}

    def read(self, source):
        rows = source.records(known=["prompt", *SIDES])
        roles = {"prompt": ["prompt", "question"], "chosen": ["chosen"], "rejected": ["rejected"]}
        columns = rows.match(roles, required=SIDES, setting=None)
        rows.report_unused([*columns.values(), "split"])
        for row in rows:
            try:
                chosen, rejected = (conversation(row, columns.get("prompt", "prompt"), side) for side in SIDES)
                if chosen[:-1] != rejected[:-1] or chosen[-1] == rejected[-1]:
                    raise UserError("chosen and rejected must differ, and in the last answer alone. Change one.")
            except UserError as error:
                source.reject(row.place, error.cause)
            else:
                split, prompt = source.split_named(row.text("split")), json.dumps(chosen[:-1])
                yield Example({"chosen": chosen, "rejected": rejected}, row.place, split, group=prompt)

    def prepare(self, examples):
        template, context = ChatTemplate(self.tokenizer), self.context
        for example in examples:
            item = {}
            try:
                for side in SIDES:
                    encoded = template.encode(example.values[side], last_only=True, max_length=context)
                    item[side], item[f"{side}_learned"] = encoded
            except UserError as error:
                yield Problem(example.place, error.cause)
            else:
                yield item

    def lengths(self, dataset):
        return dataset.lengths("chosen") + dataset.lengths("rejected")

    def collate(self, items, dataset):
        sequences = [item[side] for side in SIDES for item in items]
        return TokenBatch.pack(sequences, [item[f"{side}_learned"] for side in SIDES for item in items])

    def loss(self, model, batch, step):
        with step.without_adapter() as reference:
            before = batch.log_likelihoods(reference)
        chosen, rejected = (self.settings.beta * (batch.log_likelihoods(model) - before)).chunk(2)
        margin = chosen - rejected  # [pairs]
        logged = {"margin": Sum(margin.sum(), weight=0), "accuracy": Sum((margin > 0).sum(), weight=0)}
        return {"loss": -F.logsigmoid(margin), **logged}

    def prompt_ids(self, row):
        messages = ChatTemplate.messages(row.get("messages") or row.text("text"), role="user")
        return ChatTemplate(self.tokenizer).prompt(messages)

    @classmethod
    def sample(cls, folder):
        rows = [f"What follows {number}?,{number + 1}!,Next is {number + 1}.\n" for number in range(60)]
        (folder / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(rows), encoding="utf-8")
        return Sample(folder / "pairs.csv", "HuggingFaceTB/SmolLM2-135M-Instruct", rows=[{"text": "What follows 7?"}])


def conversation(row, prompt, side):
    """The prompt's messages, then one side's answer."""

    def field(name, role):
        try:
            return ChatTemplate.messages(row[name] if isinstance(row.get(name), list) else row.text(name), role)
        except UserError as error:
            raise UserError(f"{name}: {error.cause}") from error

    messages = field(side, "assistant")
    if messages[-1]["role"] != "assistant":
        raise UserError(f"{side}: the last message is not the assistant's. End with the answer.")
    if messages[0]["role"] != "assistant":  # a whole conversation, which repeats the prompt
        return messages
    return field(prompt, "user") + messages
