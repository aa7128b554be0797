"""DINO-WM's predictor. `rayprh.models.base` defines the shape symbols."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rayprh.config.architecture import Architecture
from rayprh.kernels import Linear, linear
from rayprh.models.base import WorldModel
from rayprh.models.dino_wm.blocks import Block, BlockStack, Mlp, StackCache
from rayprh.models.layers import build_conditioning_mlp, initialize_output_layer


class DinoWorldModel(WorldModel):
    """A frame-causal transformer with learned positions, whose tokens include the action embedding."""

    supports_cuda_graphs = True

    def __init__(self, architecture: Architecture) -> None:
        # The order of initialization determines the initial weights for a seed, so it must not change.
        super().__init__(architecture, defer_proprio_init=True)
        spec, hidden_dim = architecture.model, architecture.hidden_dim
        self.action_embedding = nn.Linear(architecture.action_dim, spec.embed_dim)
        self.positions = nn.Parameter(torch.randn(architecture.history, architecture.tokens, hidden_dim))
        self.blocks = BlockStack(Block(hidden_dim, spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(hidden_dim)
        self.initialize_proprio_embedding()
        if spec.inner_width:
            # Separate layers give each input the same initial variance, whatever its dimension.
            self.visual_in = Linear(architecture.visual_dim, hidden_dim)
            self.proprio_in = Linear(spec.embed_dim, hidden_dim, bias=False)
            self.action_in = Linear(spec.embed_dim, hidden_dim, bias=False)
        self.head: nn.Module | None = None
        if spec.inner_width or spec.predict_change:
            self.head = head = Linear(hidden_dim, architecture.latent_dim)
            initialize_output_layer(head, architecture)
        self.conditioning_mlp = build_conditioning_mlp(architecture)

    def embed_frames(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Map latents (B or 1, F, P, L) and actions (B, F, A) to tokens (B, F, P, D), without positions."""
        action_embedding = self.action_embedding(actions).unsqueeze(-2)
        visual, proprio = self.split(latent)
        if self.architecture.model.inner_width:
            tokens = self.visual_in(visual) + self.proprio_in(proprio) + self.action_in(action_embedding)
        else:
            size = (*actions.shape[:2], latent.shape[2], -1)
            tokens = torch.cat([latent.expand(size), action_embedding.to(latent.dtype).expand(size)], dim=-1)
        return tokens if self.conditioning_mlp is None else tokens + self.conditioning_mlp(actions, proprio)

    def embed_inputs(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Embed the frames and add the position embeddings."""
        return self.embed_frames(latent, actions) + self.positions[: latent.shape[1]]

    def run_block(self, index: int, tokens: Tensor, actions: Tensor) -> Tensor:
        """Apply block `index`. The tokens already contain the actions."""
        return self.blocks[index](tokens)[0]

    def project_output(self, tokens: Tensor) -> Tensor:
        """Apply the final norm, then the head; without a head, drop the action channels."""
        tokens = self.norm(tokens)
        return tokens[..., : self.architecture.latent_dim] if self.head is None else self.head(tokens)

    def predict(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Predict as the base class does, in one call of the block stack, which can fuse its blocks."""
        tokens, _ = self.blocks(self.embed_inputs(latent, actions))
        return self.compute_next_latent(tokens, latent)

    def iterate_rollout(self, start: Tensor, actions: Tensor) -> Iterator[Tensor]:
        """Roll out as the base class does, caching keys and values until the context window slides."""
        latent, context = start.unsqueeze(1), _RolloutContext(self, actions.shape[1])
        for action in actions.split(1, dim=1):
            latent = self.compute_next_latent(context.run_blocks(self.embed_frames(latent, action)), latent)
            yield latent.squeeze(1)

    def rollout_latent(self, start: Tensor, actions: Tensor) -> Tensor:
        """Return the last latent of `iterate_rollout`, without computing the earlier ones if possible.

        With `inner_width` and `predict_change`, one step's output layer and the next step's input layer are
        consecutive linear maps. Their product maps D to D dimensions, instead of D to L to D.
        """
        spec, step_count = self.architecture.model, actions.shape[1]
        # A subclass may override the methods that this bypasses.
        if not (type(self) is DinoWorldModel and spec.inner_width and spec.predict_change and step_count > 1):
            return super().rollout_latent(start, actions)
        head: Any = self.head
        hidden_layer, output_layer = (head.hidden, head.out) if isinstance(head, Mlp) else (None, head)
        visual_weight, proprio_weight = (part.T for part in self.split(output_layer.weight.T))
        visual_bias, proprio_bias = self.split(output_layer.bias)
        with torch.autocast(start.device.type, enabled=False):
            folded_weight, folded_bias = (self.visual_in.weight @ x for x in (visual_weight, visual_bias))

        gain = 1.0 if self.skip_gain is None else self.skip_gain
        visual, proprio = self.split(start.unsqueeze(1))
        visual_embedding, context = (
            linear(visual, self.visual_in.weight).float(),
            _RolloutContext(self, step_count),
        )
        output_sum = start.new_zeros(())
        for step, action in enumerate(actions.split(1, dim=1)):
            conditioning = self.visual_in.bias + self.action_in(self.action_embedding(action).unsqueeze(-2))
            if self.conditioning_mlp is not None:
                conditioning = conditioning + self.conditioning_mlp(action, proprio)
            output = self.norm(context.run_blocks(visual_embedding + self.proprio_in(proprio) + conditioning))
            output = output if hidden_layer is None else hidden_layer(output, gelu=True).float()
            output_sum = gain * output_sum + output
            proprio = proprio + linear(output, proprio_weight, proprio_bias)
            if step + 1 < step_count:
                visual_embedding = gain * visual_embedding + linear(output, folded_weight, folded_bias)
        bias_sum = sum(gain**step for step in range(step_count)) * visual_bias
        visual = gain**step_count * visual + linear(output_sum, visual_weight, bias_sum)
        return torch.cat([visual, proprio], dim=-1).squeeze(1)


class _RolloutContext:
    """The context window and the key/value cache of one rollout of `step_count` steps."""

    def __init__(self, model: DinoWorldModel, step_count: int) -> None:
        self._model, self._step_count, self._step_index = model, step_count, 0
        self._window: list[Tensor] = []
        self._cache: StackCache | None = None

    def run_blocks(self, frame: Tensor) -> Tensor:
        """Append `frame` (N, 1, P, D), without positions, and return the last block's output for it."""
        positions, history = self._model.positions, self._model.architecture.history
        self._window = [*self._window, frame][-history:]
        if self._step_index < history:
            tokens = frame + positions[self._step_index]
        else:  # Positions are absolute, so sliding the window invalidates the cache.
            tokens = (torch.cat(self._window, dim=1) if history > 1 else frame) + positions
        self._step_index += 1
        return_cache = self._step_index < min(history, self._step_count)
        tokens, self._cache = self._model.blocks(
            tokens, self._cache, last_frame_only=True, return_cache=return_cache
        )
        return tokens[:, -1:]
