"""Translates the package's weights and batches into the oracle's."""

import torch

from tests.method.oracle import Oracle


def oracle_weights(weights, role, size):
    prefix = f"{role}."
    w = {
        k.removeprefix(prefix): v.cpu().double() for k, v in weights.items() if k.startswith(prefix)
    }
    dims = [1, size.observation_dim, size.action_dim]
    dims = dims if len(w["embed.inputs"]) == sum(dims) + 3 else dims[1:]
    *matrices, biases = w["embed.inputs"].split([*dims, len(dims)])
    layers = {f"embeddings.{i}": (matrix.T, biases[i]) for i, matrix in enumerate(matrices)}
    layers |= {
        "embedding_norm": w["embed.norm"],
        "last_norm": w["head.norm"],
        "head": (w["head.weight"], w["head.bias"]),
    }
    state = {"time.weight": w["embed.time"]}
    for i in range(size.layers):
        q_bias, v_bias = w[f"{i}.attention.qv_bias"]
        state[f"blocks.{i}.self_attn.in_proj_weight"] = w[f"{i}.attention.qkv"]
        state[f"blocks.{i}.self_attn.in_proj_bias"] = torch.cat([q_bias, 0 * q_bias, v_bias])
        layers |= {
            f"blocks.{i}.self_attn.out_proj": (
                w[f"{i}.attention.out"],
                w[f"{i}.attention.out_bias"],
            ),
            f"blocks.{i}.linear1": (w[f"{i}.mlp.up"], w[f"{i}.mlp.up_bias"]),
            f"blocks.{i}.linear2": (w[f"{i}.mlp.down"], w[f"{i}.mlp.down_bias"]),
            f"blocks.{i}.norm1": w[f"{i}.attention.norm"],
            f"blocks.{i}.norm2": w[f"{i}.mlp.norm"],
        }
    for name, (weight, bias) in layers.items():
        state |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return state


def oracle_like(learner):
    size = learner.size
    oracle = Oracle(
        learner.settings, size.observation_dim, size.action_dim, size.time_steps, size.choices
    )
    for role in learner.optimizers:
        oracle.networks[role].load_state_dict(oracle_weights(learner.weights(), role, size))
    return oracle


def oracle_windows(batch):
    names = ("returns", "states", "actions", "rewards")
    return [
        {
            name: field[i, :length].cpu().double()
            for name, field in zip(names, batch[:4], strict=True)
        }
        | {"first_step": int(batch.first_steps[i])}
        for i, length in enumerate(batch.lengths.tolist())
    ]
