"""A decoder's loop as a caller writes it from interface.json, with none of qualify's code."""

import json

import numpy as np
import onnxruntime


def tokens_by_the_sheet(bundle):
    sheet = json.loads((bundle / "interface.json").read_text())
    loop, known, parts = sheet["loop"], sheet["known_answer"], sheet["parts"]
    sessions = {n: onnxruntime.InferenceSession(bundle / part["file"]) for n, part in parts.items()}

    def tensor(own):
        if "fill" in own:
            return np.full(own["shape"], own["fill"])
        return np.fromfile(bundle / own["file"], own["dtype"]).reshape(own["shape"])

    first = parts[[*loop["opening"], *loop["steps"]][0]]["inputs"]
    values = {own["source"]["name"]: tensor(known["inputs"][own["name"]]) for own in first}
    values |= {state: tensor(own) for state, own in known["first_values"].items()}

    def call(stage, at):
        part = loop[stage][at]
        inputs = parts[part]["inputs"]
        feed = {own["name"]: values[own["source"]["name"]].astype(own["dtype"]) for own in inputs}
        names = [output.name for output in sessions[part].get_outputs()]
        outputs = dict(zip(names, sessions[part].run(None, feed)))
        values.update({state: outputs[name] for state, name in loop["keeps"][stage][at].items()})
        return outputs

    for at in range(len(loop["opening"])):
        call("opening", at)
    new = sheet["preprocessing"].get("decoder_prompt") or values["new_ids"][0].tolist()
    tokens, length = [], 0
    while len(tokens) < loop["most"] and not set(tokens[-1:]) & set(loop["stop"]):
        places = np.arange(length, length := length + len(new))
        values |= {"new_ids": np.array([new]), "mask_so_far": np.ones((1, length))}
        values |= {"new_positions": places[None], "cache_position": places}
        logits = call("steps", min(len(tokens), len(loop["steps"]) - 1))["logits"][0, -1]
        logits[loop["suppressed"] + loop["suppressed_first"] * (not tokens)] = -np.inf
        new = [int(logits.argmax())]
        tokens += new
    return tokens
