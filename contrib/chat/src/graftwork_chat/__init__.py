"""The tasks `chat` and `dpo`, and OpenAI's route for chat completions."""

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [
        Component("chat", "Fine-tune a language model on conversations", "graftwork_chat.chat:Chat"),
        Component("dpo", "Teach a chat model to prefer better answers (DPO)", "graftwork_chat.dpo:Dpo"),
    ]


@hookimpl(optionalhook=True)
def graftwork_routes() -> list[Component]:
    return [Component("completions", "OpenAI's chat completions", "graftwork_chat.serving.route:add_routes")]
