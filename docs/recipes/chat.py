"""Fine-tune a causal language model on conversations, with the loss on the assistant's tokens alone."""

import json

from graftwork import Example, Problem, Sample, Sum, UserError
from graftwork_hf import CausalLMTask, ChatTemplate, TokenBatch


class Chat(CausalLMTask):
    formats = 'JSON lines or Parquet, with {"messages": [{"role": "user", "content": "…"}, …]} in each row.'
    defaults = {
        "adapter": "lora",
        "optimizer.lr": 2e-5,
        "schedule": "cosine",
        "schedule.warmup": 0.05,
        "train.batch_size": 8,
        "train.micro_batch_size": "auto",
    }
    adapter_defaults = {"optimizer.lr": 3e-4}

    def read(self, source):
        rows = source.records()
        column = rows.match({"messages": ["messages", "conversation"]}, required=["messages"], setting=None)["messages"]
        rows.report_unused([column, "split"])
        for row in rows:
            try:
                messages = ChatTemplate.messages(row.get(column))
            except UserError as error:
                source.reject(row.place, error.cause)
            else:
                yield Example({"messages": messages}, row.place, source.split_named(row.text("split")))

    def prepare(self, examples):
        template, context = ChatTemplate(self.tokenizer), self.context
        for example in examples:
            try:
                ids, learned = template.encode(example.values["messages"], max_length=context)
            except UserError as error:
                yield Problem(example.place, error.cause)
            else:
                yield {"ids": ids, "learned": learned}

    def render(self, item, dataset):
        whole, learned = self.tokenizer.decode(item["ids"]), self.tokenizer.decode(item["ids"][item["learned"]])
        return f"{whole!r}, of which it learns {learned!r}"

    def collate(self, items, dataset):
        return TokenBatch.pack([item["ids"] for item in items], [item["learned"] for item in items])

    def counts(self, batch):
        return {"loss": len(batch.labels)}  # a mean over the step's tokens, however they are divided

    def loss(self, model, batch, step):
        return {"loss": Sum(batch.loss(model))}

    def prompt_ids(self, row):
        messages = ChatTemplate.messages(row.get("messages") or row.text("text"), role="user")
        return ChatTemplate(self.tokenizer).prompt(messages)

    @classmethod
    def sample(cls, folder):
        with open(folder / "chats.jsonl", "w", encoding="utf-8") as file:
            for number in range(60):
                question = {"role": "user", "content": f"What follows {number}?"}
                answer = {"role": "assistant", "content": f"Next is {number + 1}."}
                print(json.dumps({"messages": [question, answer]}), file=file)
        rows = [{"text": "What follows 7?"}, {"text": "What follows 120?"}]
        return Sample(folder / "chats.jsonl", "HuggingFaceTB/SmolLM2-135M-Instruct", rows=rows)
