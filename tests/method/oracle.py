"""A naive CDT, written from the paper with stock torch.nn. It shares no code with the package.

It works in float64, a window at a time with no padding, and redoes every pass that an equation
names.
"""

import math

import torch
from torch import nn


class CausalTransformer(nn.Module):
    def __init__(self, input_dims, outputs, width, layers, heads, time_steps):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Linear(dim, width) for dim in input_dims)
        self.time = nn.Embedding(time_steps, width)
        self.embedding_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, norm_first=True)
            for _ in range(layers)
        )
        self.last_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs, first_step):
        """[steps, dim] for each kind of input -> [steps, kinds, outputs]."""
        tokens = []
        for t in range(len(inputs[0])):
            time = self.time.weight[min(first_step + t, len(self.time.weight) - 1)]
            tokens += [embed(x[t]) + time for embed, x in zip(self.embeddings, inputs, strict=True)]
        x = self.embedding_norm(torch.stack(tokens))
        mask = nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.last_norm(x)).unflatten(0, (-1, len(inputs)))


class Oracle:
    def __init__(self, settings, observation_dim, action_dim, time_steps, choices=()):
        self.choices, self.amounts = choices, action_dim - sum(choices)
        s = self.settings = settings
        shape = s.width, s.layers, s.heads, time_steps
        inputs = ([] if s.variant == "bc" else [1]) + [observation_dim, action_dim]
        self.networks = {
            "policy": CausalTransformer(inputs, action_dim, *shape),
            "reward": CausalTransformer([observation_dim, action_dim], 1, *shape),
        }
        self.optimizers = {
            role: torch.optim.AdamW(net.double().parameters(), weight_decay=s.weight_decay)
            for role, net in self.networks.items()
        }
        self.log_alpha = torch.zeros((), dtype=torch.float64, requires_grad=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], lr=s.alpha_learning_rate)
        self.steps_done = 0

    def actions(self, window):
        amounts, *logits = self.outputs(window)
        return torch.cat([amounts.tanh(), *(x.softmax(1) for x in logits)], 1)

    def action_error(self, window):
        amounts, *logits = self.outputs(window)
        logged, *one_hots = window["actions"].split([self.amounts, *self.choices], 1)
        error = ((amounts.tanh() - logged) ** 2).sum(1)
        for x, one_hot in zip(logits, one_hots, strict=True):
            error = error + nn.functional.cross_entropy(x, one_hot.argmax(1), reduction="none")
        return error

    def outputs(self, window):
        inputs = [window["returns"][:, None], window["states"], window["actions"]]
        inputs = inputs[1:] if self.settings.variant == "bc" else inputs
        outputs = self.networks["policy"](inputs, window["first_step"])[:, -2]  # at s_t
        return outputs.split([self.amounts, *self.choices], 1)

    def rewards(self, window, actions):
        inputs = [window["states"], actions]
        return self.networks["reward"](inputs, window["first_step"])[:, -1, 0]  # at a_t

    def learning_rate(self):
        s, done = self.settings, self.steps_done
        if done < s.warmup_steps:
            return s.learning_rate * (done + 1) / s.warmup_steps
        if s.decay == "none":
            return s.learning_rate
        angle = math.pi * (done - s.warmup_steps) / (s.steps - s.warmup_steps)
        return s.learning_rate * math.cos(angle / 2) ** 2

    def descend(self, role, loss):
        optimizer = self.optimizers[role]
        optimizer.param_groups[0]["lr"] = self.learning_rate()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.networks[role].parameters(), self.settings.gradient_clip)
        optimizer.step()

    def step(self, windows):
        s, losses = self.settings, {}

        def mean(per_step):
            return torch.cat([per_step(window) for window in windows]).mean()

        def hinge(w):
            excess = self.rewards(w, self.actions(w).detach()) - self.rewards(w, w["actions"])
            return excess.relu()

        if s.variant not in ("dt", "bc"):  # Eq. 1
            losses["reward_loss"] = mean(
                lambda w: (self.rewards(w, w["actions"]) - w["rewards"]) ** 2
            )
            if s.variant != "dt-r":
                losses["hinge"] = mean(hinge)
            self.descend("reward", sum(losses.values()))

        error = mean(self.action_error)
        losses["action_error"] = error
        if s.variant == "cdt":
            slack = s.action_error_threshold - error
            reward = mean(lambda w: self.rewards(w, self.actions(w)))
            self.descend("policy", -(reward + self.log_alpha.exp().detach() * slack))  # Eq. 2

            self.alpha_optimizer.zero_grad()
            (self.log_alpha * slack.detach()).backward()  # Eq. 4
            self.alpha_optimizer.step()
            with torch.no_grad():
                self.log_alpha.copy_(self.log_alpha.exp().clamp(s.alpha_min, s.alpha_max).log())
            losses["alpha"] = self.log_alpha.exp()
        else:
            self.descend("policy", error)
        self.steps_done += 1
        return {name: value.item() for name, value in losses.items()}
