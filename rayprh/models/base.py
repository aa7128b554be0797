"""The world-model protocol: three methods to implement, and the operations derived from them.

Shapes: B windows, N action sequences, F frames, T steps, P tokens, C visual_dim, p proprio_dim,
A action_dim, E embed_dim, L = C + E latent_dim, D hidden_dim.
A latent (..., P, L) contains each token's visual features, then the proprio embedding.
Every method except `rollout_raw` takes normalized inputs; `model.normaliser` computes them.
"""

from collections import deque
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.config.architecture import Architecture
from rayprh.errors import InputError
from rayprh.models.acceleration import get_chunk_size
from rayprh.models.normalizer import Normalizer

_INITIAL_SKIP_GAIN = 0.5


def _get_last_tensor(tensors: Iterator[Tensor]) -> Tensor:
    return deque(tensors, maxlen=1)[0]


class WorldModel(nn.Module):
    """The base class of predictors.

    A subclass sets `blocks`, and implements `embed_inputs` and `project_output`. It overrides
    `run_block` if a block takes more than the tokens, and `compute_loss` for a custom loss.

    Args:
        architecture: The dimensions of the data, and the `model` settings.
        defer_proprio_init: The subclass calls `initialize_proprio_embedding` itself.
    """

    blocks: nn.ModuleList
    supports_cuda_graphs = False  # True only if no control flow depends on the values of tensors.

    def __init__(self, architecture: Architecture, *, defer_proprio_init: bool = False) -> None:
        super().__init__()
        self.architecture = architecture
        self.normaliser = Normalizer(
            architecture.tokens, architecture.visual_dim, architecture.proprio_dim, architecture.action_dim
        )
        self.proprio_embedding = nn.Linear(architecture.proprio_dim, architecture.model.embed_dim)
        self.skip_gain = None
        if architecture.model.predict_change and architecture.model.learn_skip_gain:
            self.skip_gain = nn.Parameter(torch.tensor(_INITIAL_SKIP_GAIN))
        if not defer_proprio_init:
            self.initialize_proprio_embedding()

    @staticmethod
    def from_dino_wm(weights: Mapping[str, Tensor], history: int = 3) -> "WorldModel":
        """Build a model in evaluation mode from DINO-WM's state dictionary, inferring its dimensions.

        Args:
            weights: Tensors whose names start with `predictor.`, `action_encoder.` or `proprio_encoder.`.
            history: The number of context frames that the weights were trained with.

        Raises:
            InputError: A tensor is missing or has an inconsistent shape.
        """
        from rayprh.models.dino_wm.state_dict import load_dino_wm

        return load_dino_wm(weights, history)

    def embed_inputs(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Map latents (B, F, P, L) and actions (B, F, A) to tokens (B, F, P, D), for F <= history."""
        raise NotImplementedError(f"{type(self).__name__} does not implement embed_inputs")

    def run_block(self, index: int, tokens: Tensor, actions: Tensor) -> Tensor:
        """Apply block `index` to tokens (B, F, P, D). A frame's output must not depend on later frames."""
        return self.blocks[index](tokens)

    def project_output(self, tokens: Tensor) -> Tensor:
        """Map the last block's tokens to next latents (B, F, P, L), or their change (`predict_change`)."""
        raise NotImplementedError(f"{type(self).__name__} does not implement project_output")

    def compute_loss(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Return the scalar training loss for latents (B, F, P, L) and actions (B, F, A).

        F is `history + train.rollout_steps`. The first term is the teacher-forced error at every context
        frame, each further term is the error of one autoregressive step, and the loss is their mean.
        """
        history, target = min(self.architecture.history, latent.shape[1] - 1), latent.detach()
        context = latent[:, :history]
        predicted = self.predict(context, actions[:, :history])
        losses = [self.compute_latent_error(predicted, target[:, 1 : history + 1])[0]]
        for end in range(history + 1, latent.shape[1]):
            context = torch.cat([context[:, 1:], predicted[:, -1:]], dim=1)
            predicted = self.predict(context, actions[:, end - history : end])
            losses.append(self.compute_latent_error(predicted[:, -1], target[:, end])[0])
        return torch.stack(losses).mean() if len(losses) > 1 else losses[0]

    def forward(self, visual: Tensor, proprio: Tensor, actions: Tensor) -> Tensor:
        """Return `compute_loss` for windows of features (B, F, P, C), proprio (B, F, p) and actions."""
        return self.compute_loss(self.latent(visual, proprio), actions)

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors."""
        return self.normaliser.visual_mean.device

    @property
    def block_count(self) -> int:
        """The number of hidden states."""
        return len(self.blocks)

    def initialize_proprio_embedding(self) -> None:
        """If `fixed_proprio` is set, make the embedding orthogonal, with unit output variance, and freeze it.

        A trainable embedding can reduce the loss by reducing the norm of its targets.
        """
        spec = self.architecture.model
        if spec.fixed_proprio:
            gain = max(1.0, spec.embed_dim / self.architecture.proprio_dim) ** 0.5
            nn.init.orthogonal_(self.proprio_embedding.weight, gain)
            nn.init.zeros_(self.proprio_embedding.bias)
            self.proprio_embedding.requires_grad_(False)

    def embed_proprio(self, proprio: Tensor) -> Tensor:
        """Map proprio (..., p) to its float32 embedding (..., E), a constant if `use_proprio` is false."""
        with torch.autocast(proprio.device.type, enabled=False):
            return self.proprio_embedding(proprio * self.architecture.model.use_proprio)

    def latent(self, visual: Tensor, proprio: Tensor) -> Tensor:
        """Combine features (..., P, C) and proprio (..., p) into a latent (..., P, L)."""
        embedding = self.embed_proprio(proprio).unsqueeze(-2)
        return torch.cat([visual, embedding.expand(*visual.shape[:-1], -1)], dim=-1)

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Split a latent (..., L) into views of its visual (..., C) and proprio (..., E) channels."""
        return latent[..., : self.architecture.visual_dim], latent[..., self.architecture.visual_dim :]

    def compute_latent_error(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean squared error between two latents, and its visual term.

        With `fixed_proprio` the visual and proprio terms have equal weights; otherwise all channels do.
        """
        squared = (predicted - target).square().flatten(0, -2).mean(0)
        visual, proprio = (channels.mean() for channels in self.split(squared))
        return visual + proprio if self.architecture.model.fixed_proprio else squared.mean(), visual

    def hidden_states(self, latent: Tensor, actions: Tensor) -> Iterator[Tensor]:
        """Yield the tokens (B, F, P, D) after each block, for latents (B, F, P, L) and actions (B, F, A)."""
        tokens = self.embed_inputs(latent, actions)
        for index in range(self.block_count):
            tokens = self.run_block(index, tokens, actions)
            yield tokens

    def predict_from_block(self, tokens: Tensor, block_index: int, latent: Tensor, actions: Tensor) -> Tensor:
        """Finish `predict(latent, actions)` from `tokens`, the hidden state after `block_index` blocks."""
        for index in range(block_index, self.block_count):
            tokens = self.run_block(index, tokens, actions)
        return self.compute_next_latent(tokens, latent)

    def compute_next_latent(self, tokens: Tensor, latent: Tensor) -> Tensor:
        """Return the float32 successor of `latent`, given the last block's tokens for the same frames."""
        output = self.project_output(tokens)
        if self.skip_gain is not None:
            visual_gain = self.skip_gain.expand(self.architecture.visual_dim)
            latent = latent * F.pad(visual_gain, (0, self.architecture.model.embed_dim), value=1.0)
        return latent + output if self.architecture.model.predict_change else output.float()

    def predict(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Predict each frame's successor (B, F, P, L) from latents (B, F, P, L) and actions (B, F, A)."""
        return self.predict_from_block(self.embed_inputs(latent, actions), 0, latent, actions)

    def iterate_rollout(self, start: Tensor, actions: Tensor) -> Iterator[Tensor]:
        """Yield the latent (N, P, L) after each step of actions (N, T, A), from start (N or 1, P, L)."""
        context = deque([start.expand(len(actions), -1, -1)], maxlen=self.architecture.history)
        for end in range(1, actions.shape[1] + 1):
            predicted = self.predict(torch.stack(tuple(context), dim=1), actions[:, end - len(context) : end])
            context.append(predicted[:, -1])
            yield context[-1]

    def rollout_latent(self, start: Tensor, actions: Tensor) -> Tensor:
        """Return the last latent of `iterate_rollout`."""
        return _get_last_tensor(self.iterate_rollout(start, actions))

    def _convert_rollout_inputs(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        visual, proprio, actions = (
            torch.as_tensor(value, dtype=torch.float32, device=self.device) for value in inputs
        )
        shape = self.architecture
        expected = (shape.tokens, shape.visual_dim), (shape.proprio_dim,), (shape.action_dim,)
        if (visual.shape, proprio.shape, actions.shape[2:]) != expected or not actions.numel():
            raise InputError(
                f"expected visual {expected[0]}, proprio {expected[1]} "
                f"and actions (N, T, {shape.action_dim}), "
                f"got {tuple(visual.shape)}, {tuple(proprio.shape)} and {tuple(actions.shape)}"
            )
        return visual, proprio, actions

    @torch.no_grad()
    def rollout(self, visual: Tensor, proprio: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Roll out actions (N, T, A) from one frame's features (P, C) and proprio (p,), without gradients.

        Returns:
            The last step's features (N, P, C), and the proprio embedding (N, E) of its first token.

        Raises:
            InputError: An argument has the wrong shape.
        """
        visual, proprio, actions = self._convert_rollout_inputs(visual, proprio, actions)
        start = self.latent(visual, proprio).unsqueeze(0)
        chunks = actions.split(get_chunk_size(self))
        visual, embedding = self.split(torch.cat([self.rollout_latent(start, chunk) for chunk in chunks]))
        return visual, embedding[:, 0]

    def rollout_raw(self, visual: Tensor, proprio: Tensor, actions: Tensor) -> tuple[Tensor, Tensor | None]:
        """Roll out like `rollout`, but in raw units, for every step, and differentiably in all arguments.

        Returns:
            Features (N, T, P, C), and proprio (N, T, p): the least-squares inverse of the first token's
            embedding. Proprio is None if that inverse is undefined: without `use_proprio`, or if E < p.

        Raises:
            InputError: An argument has the wrong shape.
        """
        visual, proprio, actions = self.normaliser(*self._convert_rollout_inputs(visual, proprio, actions))
        latents = self.iterate_rollout(self.latent(visual, proprio).unsqueeze(0), actions)
        visual, embedding = self.split(torch.stack(tuple(latents), dim=1))
        visual, layer = self.normaliser.denormalize_visual(visual), self.proprio_embedding
        if not self.architecture.model.use_proprio or layer.out_features < layer.in_features:
            return visual, None
        proprio = (embedding[:, :, 0] - layer.bias) @ torch.linalg.pinv(layer.weight).T
        return visual, self.normaliser.denormalize_proprio(proprio)
