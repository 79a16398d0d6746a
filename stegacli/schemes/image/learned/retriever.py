"""The retriever: a ResNet from `transformers` that decodes the bits of a stego image."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor, nn

from stegacli.errors import InputError
from stegacli.extras import import_optional
from stegacli.files.container import HeaderRecord

INPUT_MEAN = 0.45
INPUT_STD = 0.225
ChannelCount = Annotated[int, Field(ge=4, le=4096)]
BlockCount = Annotated[int, Field(ge=1, le=40)]


class ResNetShape(HeaderRecord, frozen=True):
    """A ResNet's dimensions, named as in `transformers.ResNetConfig`. The defaults are those of ResNet-50."""

    embedding_size: ChannelCount = 64
    hidden_sizes: tuple[ChannelCount, ChannelCount, ChannelCount, ChannelCount] = (256, 512, 1024, 2048)
    depths: tuple[BlockCount, BlockCount, BlockCount, BlockCount] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"


class Retriever(nn.Module):
    """A ResNet with a linear head that has one output for each bit."""

    def __init__(self, shape: ResNetShape, bit_count: int, max_pooling: bool = True) -> None:
        super().__init__()
        transformers = import_optional("transformers", "models")
        self.resnet = transformers.ResNetModel(transformers.ResNetConfig(**shape.model_dump(mode="json")))
        self.head = nn.Linear(shape.hidden_sizes[-1], bit_count)
        if not max_pooling:
            # Doubling the stem's stride keeps the center of each pooling window instead of its maximum.
            self.resnet.embedder.embedder.convolution.stride = (4, 4)
            self.resnet.embedder.pooler = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, (batch, 3, height, width) from 0 to 1, to LLRs that are positive for bit 1."""
        features = self.resnet((images - INPUT_MEAN) / INPUT_STD).pooler_output.flatten(1)
        return self.head(features).float()


def load_pretrained_resnet(name: str) -> tuple[ResNetShape, dict[str, Any]]:
    """Return the shape and state dict of the ResNet at `name`, a directory or a Hugging Face identifier."""
    transformers = import_optional("transformers", "models")
    # Otherwise transformers warns about the classifier's weights, which are unused on purpose.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model_type = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
        if model_type != "resnet":
            raise ValueError(f"its model_type is {model_type}; expected resnet")
        resnet = transformers.ResNetModel.from_pretrained(name, use_safetensors=True)
        shape = ResNetShape(**{field: getattr(resnet.config, field) for field in ResNetShape.model_fields})
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name}: cannot be loaded as a ResNet: {str(error).splitlines()[0]}",
            "It needs safetensors weights. Leave out --pretrained to start from random ones.",
        ) from error
    return shape, resnet.state_dict()
