"""Downloads a small Llama model and writes it as GGUF, without PyTorch.

Usage: convert.py REPOSITORY FOLDER FILE
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

WEIGHTS = "model.safetensors"
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def tensors(file: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Reads a safetensors file: the length of a JSON index, the index, and then the data."""
    with file.open("rb") as stream:
        index = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, and only BF16 can be converted")
        first, end = entry["data_offsets"]
        halves = np.fromfile(file, "<u2", count=(end - first) // 2, offset=start + first)
        # A bfloat16 is the upper half of a float32.
        yield name, np.left_shift(halves, 16, dtype="<u4").view("<f4").reshape(entry["shape"])


def interleaved(weights: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Transformers rotates each row of a head with the one half a head on, and llama.cpp with
    its neighbour."""
    within = np.arange(head_size).reshape(2, -1).T.ravel()
    heads = np.arange(0, len(weights), head_size)
    return weights[np.add.outer(heads, within).ravel()]


def describe(writer: gguf.GGUFWriter, config: dict[str, Any], head_size: int) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    added = {token["id"] for token in tokenizer["added_tokens"]}
    numbers = range(len(by_id))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in numbers])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in added else gguf.TokenType.NORMAL for n in numbers]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def main(repository: str, folder: Path, file: Path) -> None:
    snapshot_download(repository, local_dir=folder, allow_patterns=["*.json", WEIGHTS])
    config = json.loads((folder / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    unfinished = file.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    describe(writer, config, head_size)
    add_tokenizer(writer, folder)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, weights in tensors(folder / WEIGHTS):
        name = names[source.removesuffix(".weight")] + ".weight"
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weights = interleaved(weights, head_size)
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, QUANTIZATION), raw_dtype=QUANTIZATION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(file)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
