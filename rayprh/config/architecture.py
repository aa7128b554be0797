"""A predictor's dimensions, parameter count and FLOP count, computed without torch."""

from rayprh.config.base import Spec
from rayprh.config.model import ModelSpec


class Architecture(Spec):
    """Everything that determines the shapes of a predictor. A checkpoint stores it as `config.json`.

    For a plugin, the counts are estimates: those of a transformer with the settings in `model`.

    Attributes:
        tokens: Tokens per frame, P.
        visual_dim: Channels of an encoder token, C.
        proprio_dim: Length of a proprio vector.
        action_dim: Length of one model step's actions: frameskip times the environment's action length.
        history: Maximum number of context frames.
        model: The sweep's settings for this predictor.
    """

    tokens: int
    visual_dim: int
    proprio_dim: int
    action_dim: int
    history: int
    model: ModelSpec = ModelSpec()

    @property
    def latent_dim(self) -> int:
        """Channels of a latent token: the visual features, then the proprio embedding."""
        return self.visual_dim + self.model.embed_dim

    @property
    def hidden_dim(self) -> int:
        """Channels of the residual stream."""
        return self.model.inner_width or self.latent_dim + self.model.embed_dim

    @property
    def attention_dim(self) -> int:
        """Channels of the queries of all heads."""
        return self.model.heads * self.model.head_dim

    @property
    def matmul_parameter_count(self) -> int:
        """Entries of the weight matrices that multiply every token."""
        spec = self.model
        has_projections = spec.inner_width or spec.architecture != "dino_wm"
        projections = 2 * self.visual_dim if has_projections else 0
        return self.hidden_dim * (spec.depth * (4 * self.attention_dim + 2 * spec.mlp_dim) + projections)

    @property
    def frame_flops(self) -> int:
        """Forward FLOPs per frame, averaged over a window of `history` frames."""
        attention_flops = self.model.depth * 2 * self.attention_dim * self.tokens * (self.history + 1)
        return self.tokens * (2 * self.matmul_parameter_count + attention_flops)

    @property
    def activation_count(self) -> int:
        """Elements of the largest activation for one window."""
        channel_count = max(3 * self.attention_dim, self.model.mlp_dim, self.latent_dim)
        return self.history * self.tokens * channel_count
