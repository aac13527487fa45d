"""How time and memory grow with samples and entries, on tiny models, and a model over 2 GB.

python tests/benchmarks/growth.py
"""

import sys
import tempfile
from pathlib import Path

from measuring import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "harness"))


def main(root):
    import transformers
    from project import Project, classifier
    from tiny import Checkpoints, tokenizer

    checkpoint = Checkpoints(root / "checkpoints")["bert"]

    def run(label, entries):
        project = Project(root / label, root / label / ".cache").models(entries)
        measure(label, [sys.executable, "-m", "pytest", "-n", "auto"], project.root, project.env)
        return project

    (root / "lines.txt").write_text(
        "".join(f"rare{n % 2000} rare{n // 2000}\n" for n in range(100_000))
    )
    for count in (1_000, 10_000):
        samples = {"path": root / "lines.txt", "limit": count}
        run(f"{count} samples", {"tiny": classifier(checkpoint, samples=samples)})
    for count in (2, 20):
        ranges = [{"batch": [1, 3], "sequence": [2, 60 + at]} for at in range(count)]
        run(
            f"{count} entries",
            {f"m{n}": classifier(checkpoint, axes=a) for n, a in enumerate(ranges)},
        )

    config = transformers.BertConfig(
        vocab_size=480_000, hidden_size=1024, num_attention_heads=16, num_hidden_layers=8
    )
    transformers.BertForSequenceClassification(config).save_pretrained(root / "large")
    tokenizer().save_pretrained(root / "large")
    project = run("a model over 2 GB", {"large": classifier(root / "large", target="jetpack-6.2")})
    size = (project.reports / "large/model/model.onnx.data").stat().st_size
    verified = project.qualify("verify", "reports/large").returncode == 0
    print(f"  {size / 1e9:.2f} GB of external data; qualify verify passes: {verified}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
