"""Any of timm's models as a backbone: images of any size in, and its feature maps (N, C, H, W) out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.small_maps import use_faster_linears


class Backbone(nn.Module):
    """`channels` and `strides` describe its maps of the magnified image. A model of a fixed size gets that in tiles."""

    def __init__(self, timm: Any, name: str, smallest: Sequence[int], magnify: float = 1.0) -> None:
        super().__init__()
        self.magnify = magnify
        self.name = name.split(".")[0]
        self.arguments: dict[str, Any] = {"features_only": True}
        self.tile: tuple[int, int] | None = None
        width, height = (min(side, 224) for side in smallest)
        try:
            self.model = self.create(timm)
            self.channels: list[int] = self.model.feature_info.channels()
            self.strides: list[int] = self.model.feature_info.reduction()
            with torch.no_grad():
                found = [each.shape[1] for each in self.eval()(torch.zeros(1, 3, height, width))]
            assert found == self.channels, f"its maps have {found} channels, and it says {self.channels}"
        except Exception as error:  # each family fails in its own way
            raise UserError(
                f"timm's {name} gives no feature maps of {width}×{height} images: {str(error)[:300]}"
            ) from None
        if "dynamic_img_size" in self.arguments:  # it is resampled in each step, which has no deterministic gradient
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and not name.endswith("pos_embed"))
        use_faster_linears(self.model)
        self.train()

    def create(self, timm: Any) -> Any:
        defaults = timm.get_pretrained_cfg(self.name)
        if defaults and defaults.fixed_input_size:
            try:
                model = timm.create_model(self.name, dynamic_img_size=True, **self.arguments)
                if any(getattr(layer, "dynamic_img_size", False) for layer in model.modules()):
                    self.arguments["dynamic_img_size"] = True
                    return model
            except TypeError:
                pass
            self.tile = defaults.input_size[1:]
        return timm.create_model(self.name, **self.arguments)

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """timm's own loader adapts names and position embeddings, but passes over what is missing."""
        import timm

        def state(**more: Any) -> dict[str, Tensor]:
            with torch.random.fork_rng([]):
                return timm.create_model(self.name, **self.arguments, **more).state_dict()

        try:
            loaded = state(pretrained=True, pretrained_cfg_overlay={"state_dict": weights})
        except (RuntimeError, KeyError) as error:
            raise UserError(f"the --pretrained weights do not fit {self.name}: {str(error)[:400]}") from None
        drawn = [name for name, each in self.model.named_parameters() if each.ndim > 1 and each.std() > 0]
        fresh = state()
        if missing := [name for name in drawn if loaded[name].equal(fresh[name])]:
            raise UserError(f"the --pretrained weights do not fit {self.name}: they have no {missing[0]}.")
        self.model.load_state_dict(loaded)

    def forward(self, images: Tensor) -> list[Tensor]:
        multiple = 1 if self.tile else max(self.strides)
        size = [max(1, round(side * self.magnify / multiple)) * multiple for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear")
        return self.in_tiles(images, *self.tile) if self.tile else self.maps(images)

    def maps(self, images: Tensor) -> list[Tensor]:
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return [each.permute(0, 3, 1, 2) if channels_last else each for each in self.model(images)]

    def in_tiles(self, images: Tensor, tile_height: int, tile_width: int) -> list[Tensor]:
        """Padded, not stretched, so that a training crop and a whole image are seen at the same scale."""
        height, width = images.shape[2:]
        padded = F.pad(images, (0, -width % tile_width, 0, -height % tile_height))
        rows = [[self.maps(tile) for tile in row.split(tile_width, 3)] for row in padded.split(tile_height, 2)]
        joined = []
        for level, stride in enumerate(self.strides):
            whole = torch.cat([torch.cat([tile[level] for tile in row], 3) for row in rows], 2)
            joined.append(whole[:, :, : math.ceil(height / stride), : math.ceil(width / stride)])
        return joined
