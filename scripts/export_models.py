"""Export the benchmark's models, with seeded random weights, to ONNX.

Usage: python scripts/export_models.py FOLDER [resnet18 resnet50 bert-base]
Needs torch, torchvision and transformers, and downloads nothing.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch


def export(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], output: str, path: Path
) -> None:
    draft = path.with_suffix(".draft")
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        str(draft),
        input_names=list(inputs),
        output_names=[output],
        opset_version=17,
        dynamo=False,
    )
    draft.replace(path)


def export_resnet(name: str, path: Path) -> None:
    import torchvision

    export(
        getattr(torchvision.models, name)(), {"image": torch.randn(1, 3, 224, 224)}, "logits", path
    )


def export_bert(path: Path) -> None:
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.BertConfig(attn_implementation="eager")
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state

    ids = torch.randint(0, 30000, (1, 128))
    # With nothing masked, tracing would leave the mask out of the graph.
    mask = (torch.arange(128) < 100).long().unsqueeze(0)
    export(Encoder(), {"input_ids": ids, "attention_mask": mask}, "hidden", path)


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "resnet18": partial(export_resnet, "resnet18"),
    "resnet50": partial(export_resnet, "resnet50"),
    "bert-base": export_bert,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(EXPORTERS):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for model in sys.argv[2:] or EXPORTERS:
        torch.manual_seed(0)
        EXPORTERS[model](folder / f"{model}.onnx")
