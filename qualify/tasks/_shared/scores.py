"""The base of the tasks whose file may turn logits into probabilities."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from qualify import Decision
from qualify.task import Output
from qualify.tasks._shared.pretrained import PretrainedTask

SCORE_OPTIONS: Mapping[str, Any] = {
    "activation": Literal["none", "softmax", "log-softmax", "sigmoid"],
    "temperature": Annotated[float, Field(gt=0)],
}
_LEAST_PROBABILITY = 0.05  # Below it, an error counts by its size and not by its share.


class ScoresTask(PretrainedTask):
    """Applies the entry's `activation` and `temperature` to the model's logits."""

    option_types = SCORE_OPTIONS
    _class_axis: int | None = None

    @property
    def _activation(self) -> str:
        return self.options.get("activation", "none")

    @property
    def _above_half(self) -> str | Decision:
        """The decision that a class has a probability above one half."""
        return (
            Decision.named("threshold", level=0.5) if self._activation == "sigmoid" else "threshold"
        )

    @property
    def _whole_input_decision(self) -> str | Decision:
        """The decision for one vector of scores, by what the checkpoint was trained for."""
        if len(self.labels) == 1:
            return "ranking"  # A reranker or a regression: one score has no argmax.
        kinds = {"multi_label_classification": self._above_half, "regression": "none"}
        return kinds.get(getattr(self._config, "problem_type", ""), "argmax")

    def _scores(
        self, axes: tuple[str | None, ...] = ("batch",), decision: str | Decision = "argmax"
    ) -> Output:
        """The description of an output of logits or probabilities."""
        least = _LEAST_PROBABILITY if self._activation in ("softmax", "sigmoid") else 0.0
        return Output(axes, decision, least, self._class_axis)

    def _activated(self, logits: Any) -> Any:
        if (temperature := self.options.get("temperature", 1)) != 1:
            logits = logits / temperature
        if self._activation in ("softmax", "log-softmax"):
            return getattr(logits, self._activation.replace("-", "_"))(self._class_axis or -1)
        return logits.sigmoid() if self._activation == "sigmoid" else logits

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        return self._activated(super().forward(model, inputs))
