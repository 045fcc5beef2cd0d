"""The models of the NPU benchmarks that bench.onnx.models lacks, and real inputs for them."""

import shutil
from pathlib import Path

import numpy as np

DEFAULT_FOLDER = Path.home() / ".cache" / "sluice" / "models"


def pretrained_resnet18(folder: Path) -> Path:
    from bench.onnx.models import classifier, export_once

    def build():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from torchvision.models import resnet18

        network = resnet18()
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        network.load_state_dict(load_file(weights))
        return classifier(network.eval(), small=False)

    return export_once(folder / "resnet18-pretrained", build)


def pretrained_dinov2(folder: Path) -> Path:
    from bench.onnx.models import Flat, classifier, export_once

    def build():
        from transformers import AutoModel

        network = AutoModel.from_pretrained("facebook/dinov2-small")
        model = classifier(Flat(network, lambda model, x: (model(x)[0],)).eval(), small=False)
        model.outputs = ["states"]
        return model

    return export_once(folder / "dinov2-small-pretrained", build)


def pretrained_minilm(folder: Path) -> Path:
    path = folder / "all-MiniLM-L6-v2" / "model.onnx"
    if not path.exists():
        from huggingface_hub import hf_hub_download

        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return path


def pretrained_decoder(repository: str, folder: Path) -> Path:
    from bench.onnx.models import decoder, export_once

    def build():
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(repository).float()
        model = decoder(network, small=True, with_past=True)
        model.module.eval()
        return model

    return export_once(folder / f"{repository.split('/')[-1]}-pretrained", build)


def photo_crops(count: int, seed: int) -> np.ndarray:
    """Random crops of the photograph that matplotlib ships, normalised as for ImageNet."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photo = Image.open(get_sample_data("grace_hopper.jpg")).convert("RGB")
    random = np.random.default_rng(seed)
    crops = []
    for _ in range(count):
        side = int(random.integers(160, min(photo.size)))
        x, y = (int(random.integers(size - side)) for size in photo.size)
        crops.append(np.asarray(photo.crop((x, y, x + side, y + side)).resize((224, 224))))
    pixels = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32)


def everyday_prose(repository: str, length: int) -> np.ndarray:
    """Token ids of the paragraphs in prose.txt, which a model wrote on unrelated subjects."""
    from transformers import AutoTokenizer

    paragraphs = Path(__file__).with_name("prose.txt").read_text().splitlines()
    tokenizer = AutoTokenizer.from_pretrained(repository)
    return np.array(tokenizer(paragraphs, truncation=True, max_length=length)["input_ids"])


def passages(repository: str, count: int, length: int, skip: int = 0) -> np.ndarray:
    """Token ids of English text: passages spread over the language reference that Python ships."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    prose = [p for p in dict.fromkeys(paragraphs) if len(p) > 6 * length and "::=" not in p]
    chosen = prose[skip::2][:: len(prose) // 2 // count][:count]
    return np.array(tokenizer(chosen, truncation=True, max_length=length)["input_ids"])
