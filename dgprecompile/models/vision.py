"""The images that a model's vision tower takes, as far as its config says."""

from typing import Any, NamedTuple

from dgprecompile.models.config import Config

# The largest image of Qwen's processors, whose limit is the highest of these families.
MOST_IMAGE_TOKENS = 16384


class Tower(NamedTuple):
    token: int  # stands for a part of an image in a prompt
    patch: tuple[int, ...]  # the shape of one patch's pixels
    merge: int  # a token covers this many patches each way
    grid: str  # the name of the tensor that has an image's frames, rows and columns of patches
    fixed_tokens: int = 0  # if set, every image is one `patch`, and has this many tokens

    def tokens(self, rows: int, columns: int) -> int:
        return self.fixed_tokens or rows * columns

    def tensors(self, rows: int, columns: int) -> tuple[Any, Any]:
        """The pixels and the grid of an image of that many tokens each way, as the model's processor gives them."""
        import torch

        if self.fixed_tokens:
            return torch.empty(1, *self.patch, device="cpu"), torch.tensor([1], device="cpu")
        grid = torch.tensor([[1, rows * self.merge, columns * self.merge]], device="cpu")
        return torch.empty(rows * columns * self.merge**2, *self.patch, device="cpu"), grid


def tower_of(config: Config) -> Tower | None:
    """The vision tower, if the model has one of a known family: Qwen's, Kimi's or Gemma 3's."""
    own = config.data.get("vision_config")
    if not isinstance(own, dict):
        return None
    values = {**own, **(own.get("img_token_compression_config") or {})}
    names = ("image_token_id", "image_token_index", "media_placeholder_token_id")
    token, side = next(filter(None, map(config.get, names)), None), values.get("patch_size")
    channels = values.get("in_channels") or values.get("num_channels") or 3
    if type(token) is not int or type(side) is not int:
        return None
    if (merge := values.get("spatial_merge_size")) and (frames := values.get("temporal_patch_size")):
        return Tower(token, (channels * frames * side * side,), merge, "image_grid_thw")
    if kernel := values.get("merge_kernel_size"):
        return Tower(token, (channels, side, side), kernel[0], "grid_thws")
    if (tokens := config.get("mm_tokens_per_image")) and (size := values.get("image_size")):
        return Tower(token, (channels, size, size), size // side, "num_patches", tokens)
    return None
