"""Model stitching: one model's first blocks, joined to another's last blocks by trained adapters."""

import copy
from typing import Self

from torch import Tensor, nn

from rayprh.config.stitch import require_valid_split
from rayprh.errors import InputError
from rayprh.models.base import WorldModel
from rayprh.models.dino_wm.blocks import Adapter, Block, BlockStack, Mlp
from rayprh.models.dino_wm.model import DinoWorldModel
from rayprh.models.layers import initialize_output_layer


def _stitch_dino_models(
    front: DinoWorldModel, back: DinoWorldModel, depth: int, mlp_dim: int | None, back_blocks: bool
) -> DinoWorldModel:
    """Modify `front` in place. The result is a `DinoWorldModel`, so its rollout uses the KV cache."""
    adapter = Adapter(Mlp(front.architecture.hidden_dim, mlp_dim, back.architecture.hidden_dim))
    later_blocks = list(back.blocks)[depth:] if back_blocks else []
    front.blocks = BlockStack([*list(front.blocks)[:depth], adapter, *later_blocks])
    for block in front.blocks:
        if isinstance(block, Block):
            block.dropout = 0.0  # Frozen blocks compute the same function in training and in planning.
    front.norm = back.norm
    front.head = head = Mlp(back.architecture.hidden_dim, mlp_dim, front.architecture.latent_dim)
    initialize_output_layer(head.out, front.architecture)
    return front


def _measure_hidden_dims(model: WorldModel) -> list[int]:
    shape = model.architecture
    latent = model.normaliser.visual_mean.new_zeros(1, 1, shape.tokens, shape.latent_dim)
    actions = latent.new_zeros(1, 1, shape.action_dim)
    return [tokens.shape[-1] for tokens in model.hidden_states(latent, actions)]


class StitchedWorldModel(WorldModel):
    """A stitch of two frozen models of any architecture. `stitch` documents the parameters."""

    def __init__(
        self, front: WorldModel, back: WorldModel, depth: int, mlp_dim: int | None, back_blocks: bool
    ) -> None:
        super().__init__(front.architecture)
        self.front, self.back, self.depth = front.eval(), back.eval(), depth
        self.normaliser, self.proprio_embedding = front.normaliser, front.proprio_embedding
        self.skip_gain = front.skip_gain
        self.supports_cuda_graphs = front.supports_cuda_graphs and back.supports_cuda_graphs
        self._back_block_count = back.block_count - depth if back_blocks else 0
        front_dims, back_dims = _measure_hidden_dims(front), _measure_hidden_dims(back)
        output_dim = back_dims[depth - 1 + self._back_block_count]
        self.blocks = nn.ModuleList([Mlp(front_dims[depth - 1], mlp_dim, back_dims[depth - 1])])
        self.norm = nn.LayerNorm(output_dim, elementwise_affine=False)
        self.head = Mlp(output_dim, mlp_dim, front.architecture.latent_dim)
        initialize_output_layer(self.head.out, front.architecture)

    @property
    def block_count(self) -> int:
        """The front's blocks, the adapter and the back's blocks."""
        return self.depth + 1 + self._back_block_count

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the adapters. The frozen models stay in evaluation mode."""
        super().train(mode)
        self.front.eval()
        self.back.eval()
        return self

    def embed_proprio(self, proprio: Tensor) -> Tensor:
        """Apply the front's proprio embedding."""
        return self.front.embed_proprio(proprio)

    def embed_inputs(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Apply the front's input embedding."""
        return self.front.embed_inputs(latent, actions)

    def run_block(self, index: int, tokens: Tensor, actions: Tensor) -> Tensor:
        """Apply a block of the front, the adapter, or a block of the back."""
        if index < self.depth:
            return self.front.run_block(index, tokens, actions)
        if index == self.depth:
            return self.blocks[0](tokens).to(tokens.dtype)
        back_actions = self.back.normaliser.actions(self.normaliser.denormalize_actions(actions))
        return self.back.run_block(index - 1, tokens, back_actions)

    def project_output(self, tokens: Tensor) -> Tensor:
        """Project into the front's latent space."""
        return self.head(self.norm(tokens))


def stitch(
    front: WorldModel, back: WorldModel, depth: int, width: int | None, back_blocks: bool = True
) -> WorldModel:
    """Join copies of two models: `front`'s first blocks, an adapter, `back`'s later blocks, and a head.

    The head projects into `front`'s latent space, so that rollouts are autoregressive. Only the adapter
    and the head require gradients.

    Args:
        front: Supplies the input embedding and blocks 1 to `depth`.
        back: Supplies the blocks after `depth`.
        depth: The split depth.
        width: The hidden dimension of the adapter and of the head. None makes both linear.
        back_blocks: False omits `back`'s blocks, which gives the `no_back` control.

    Raises:
        InputError: The models differ in tokens or history, or `depth` is out of range.
    """
    front_shape, back_shape = front.architecture, back.architecture
    if (front_shape.tokens, front_shape.history) != (back_shape.tokens, back_shape.history):
        raise InputError(
            f"cannot stitch a model of {front_shape.tokens} tokens and history {front_shape.history} "
            f"to one of {back_shape.tokens} tokens and history {back_shape.history}"
        )
    require_valid_split(depth, front.block_count, back.block_count, "these models")
    front, back = (copy.deepcopy(model).requires_grad_(False) for model in (front, back))
    device = front.device
    if type(front) is DinoWorldModel and type(back) is DinoWorldModel:
        return _stitch_dino_models(front, back, depth, width, back_blocks).to(device)
    return StitchedWorldModel(front, back, depth, width, back_blocks).to(device)
