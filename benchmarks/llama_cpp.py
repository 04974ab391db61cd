"""llama.cpp as a peer: SmolLM2's weights in its format, and its own timing of them."""

import json
import subprocess

import transformers

from benchmarks.measure import THREADS


def write_gguf(model, name, path, kind):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    backend = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    pieces = json.loads(backend.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # it turns neighbouring channels
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        form = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), form)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), data, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def timer(program, path, tokens):
    """A function that gives the seconds of a prompt and its continuation, loading left out."""
    flags = f"-t {THREADS} -p 0 -n 0 -pg {tokens},{tokens} -fa 1 -r 1 -o json".split()

    def seconds():
        done = subprocess.run([program, "-m", path, *flags], capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ns"] / 1e9

    return seconds
