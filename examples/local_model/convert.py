"""Convert SmolLM3's published weights to a Q8_0 GGUF file. llama.cpp's own converter would need torch."""

import json
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType, TokenType
from gguf.utility import SafetensorsLocal
from tqdm import tqdm

ARCHITECTURE = gguf.MODEL_ARCH.SMOLLM3


def convert_to_gguf(source_directory: Path, output_file: Path) -> None:
    config = json.loads((source_directory / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output_file, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, source_directory, config["vocab_size"])
    add_weights(
        writer, source_directory, config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, source_directory: Path, vocabulary_size: int) -> None:
    tokenizer = json.loads((source_directory / "tokenizer.json").read_bytes())
    tokens = [(f"[PAD{index}]", TokenType.UNUSED) for index in range(vocabulary_size)]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text, TokenType.NORMAL
    for added_token in tokenizer["added_tokens"]:
        tokens[added_token["id"]] = (
            added_token["content"],
            TokenType.CONTROL if added_token["special"] else TokenType.USER_DEFINED,
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([token_type for _, token_type in tokens])
    vocabulary = gguf.SpecialVocab(source_directory, load_merges=True)
    vocabulary.add_special_token["bos"] = False
    vocabulary.add_to_gguf(writer)


def add_weights(writer: gguf.GGUFWriter, source_directory: Path, layer_count: int, head_size: int) -> None:
    tensor_names = gguf.get_tensor_name_map(ARCHITECTURE, layer_count)
    tensors = [
        item
        for shard in sorted(source_directory.glob("*.safetensors"))
        for item in SafetensorsLocal(shard).tensors.items()
    ]
    for name, tensor in tqdm(tensors, desc="Converting", unit="tensor"):
        weights = gguf.dequantize(
            tensor.mmap_bytes().reshape(*tensor.shape[:-1], -1), GGMLQuantizationType[tensor.dtype]
        )
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent rows of a head; the published weights pair its two halves.
            weights = weights.reshape(-1, 2, head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        quantization_type = GGMLQuantizationType.Q8_0 if weights.ndim == 2 else GGMLQuantizationType.F32
        writer.add_tensor(
            f"{tensor_names[name.removesuffix('.weight')]}.weight",
            gguf.quantize(weights, quantization_type),
            raw_dtype=quantization_type,
        )
