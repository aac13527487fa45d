"""Where the answer to a question starts and ends in its context."""

from typing import Any

from qualify import Decision
from qualify.task import Output
from qualify.tasks._shared.text import TOKENS, TextTask, sentences

_QUESTIONS = ("Who was it?", "When did it happen?", "What went wrong?", "Where is it?", "How many?")


class QuestionAnswering(TextTask):
    gates = ("min_f1",)
    outputs = {
        "start_logits": Output(TOKENS, Decision.named("span")),
        "end_logits": Output(TOKENS, "none"),
    }

    def load(self) -> Any:
        model = self._load_model("AutoModelForQuestionAnswering")
        self._read_tokenizer(model)
        return model

    def samples(self) -> list[Any]:
        lines = sentences()
        contexts = (" ".join([*lines, *lines][at : at + 3]) for at in range(len(lines)))
        return [(_QUESTIONS[at % len(_QUESTIONS)], text) for at, text in enumerate(contexts)]

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        found = model(**inputs, return_dict=True)
        return found.start_logits, found.end_logits
