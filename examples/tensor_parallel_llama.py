"""Tensor-parallel decoding of a Llama-style model, with the fused allreduce and norm.

    torchrun --nproc-per-node 3 examples/tensor_parallel_llama.py

Each rank has some of the attention heads, and some of each MLP. Rank 0 checks the logits against
the whole model in Transformers. With --seeded it downloads nothing.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional
from tutti_torch import ops

PROMPT = "The best way to add numbers on many computers is"


def fused(partial, residual, norm):
    return ops.allreduce_rms_norm(partial, residual, norm.weight, norm.variance_epsilon)


def unfused(partial, residual, norm):
    dist.all_reduce(partial)
    return functional.rms_norm(
        residual.add_(partial), norm.weight.shape, norm.weight, norm.variance_epsilon
    )


class Shard:
    """This rank's part of one layer, and its cache of keys and values."""

    def __init__(self, layer, config, positions):
        def own(linear, dim):
            return linear.weight.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()

        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = [own(p, 0) for p in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.output = own(attention.o_proj, 1)
        self.gate, self.up, self.down = (
            own(mlp.gate_proj, 0),
            own(mlp.up_proj, 0),
            own(mlp.down_proj, 1),
        )
        heads = config.num_key_value_heads // dist.get_world_size()
        self.cache = self.up.new_zeros(2, heads, positions, config.head_dim)

    def attend(self, x, position, cos, sin):
        def rotate(t):
            first, second = t.chunk(2, -1)
            return t * cos + torch.cat((-second, first), -1) * sin

        q, k, v = (functional.linear(x, w).view(-1, 1, self.cache.shape[-1]) for w in self.qkv)
        self.cache[:, :, position : position + 1] = torch.stack((rotate(k), v))
        keys, values = self.cache[:, :, : position + 1]
        heads = functional.scaled_dot_product_attention(rotate(q), keys, values, enable_gqa=True)
        return functional.linear(heads.reshape(1, -1), self.output)

    def feed_forward(self, x):
        hidden = functional.silu(functional.linear(x, self.gate)) * functional.linear(x, self.up)
        return functional.linear(hidden, self.down)


def decode(model, prompt, new_tokens, add_and_norm):
    """Returns the tokens, the logits after each, and the median seconds for one."""
    body, tokens, logits, times = model.model, list(prompt), [], []
    positions = len(prompt) + new_tokens
    shards = [Shard(layer, model.config, positions) for layer in body.layers]
    norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
    own_words = model.lm_head.weight.chunk(dist.get_world_size())[dist.get_rank()]
    for position in range(positions):
        start = time.perf_counter()
        residual = body.embed_tokens.weight[tokens[position]].clone()[None]
        cos, sin = body.rotary_emb(residual, torch.tensor([[position]], device=model.device))
        x = norms[0](residual)
        for shard, layer, next_norm in zip(shards, body.layers, norms[1:], strict=True):
            partial = shard.attend(x, position, cos, sin)
            x = add_and_norm(partial, residual, layer.post_attention_layernorm)
            x = add_and_norm(shard.feed_forward(x), residual, next_norm)
        logits.append(x.new_empty(model.config.vocab_size))
        dist.all_gather_into_tensor(logits[-1], functional.linear(x[0], own_words))
        best = logits[-1].argmax().item()
        times.append(time.perf_counter() - start)
        if position + 1 >= len(prompt):
            tokens.append(best)
    return tokens[:-1], torch.stack(logits), statistics.median(times)


def seeded_model():
    """The shape of the default model, with the same random weights on every rank."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    weights.add_argument("--seeded", action="store_true", help="random weights of that shape")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to the prompt")
    flags = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("tutti")
    if flags.seeded:
        model, prompt, text_of = seeded_model(), list(range(10)), str
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            flags.model, dtype=torch.float32, use_kernels=False
        )
        prompt, text_of = tokenizer.encode(PROMPT), tokenizer.decode
    model.to(device)
    for name in ("num_key_value_heads", "intermediate_size", "vocab_size"):
        if (size := getattr(model.config, name)) % dist.get_world_size() != 0:
            parser.error(f"the number of ranks must divide the model's {name}, which is {size}")

    for way in (unfused, fused):
        tokens, logits, seconds = decode(model, prompt, flags.tokens, way)
        if dist.get_rank() == 0:
            whole = model(torch.tensor([tokens], device=device)).logits[0]
            torch.testing.assert_close(logits, whole, rtol=0, atol=2e-3)
            difference = (logits - whole).abs().max()
            print(
                f"{way.__name__}: {seconds * 1000:.1f} ms a token, logits within {difference:.0e}"
            )
    if dist.get_rank() == 0:
        print(text_of(tokens))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
