"""The `model` and `lora` sections of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import Name, Names, Number, Positive, Whole, without_nulls

Precision = Literal["float32", "bfloat16", "float16"]
Attention = Literal["auto", "sdpa", "eager", "flash_attention_2"]


def checked_template_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"cannot set {name}, which comes from each row")
    return options


class ModelSettings(Described):
    name: Name
    """The base model to fine-tune: a Hub id or a local folder."""
    revision: Name | None = None
    """The branch, tag or commit to load, for a model on the Hub."""
    chat_template: Name | None = None
    """A Jinja file to use in place of the model's own chat template."""
    template_options: Annotated[
        dict[str, JsonValue],
        BeforeValidator(without_nulls),
        AfterValidator(checked_template_options),
    ] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    dtype: Literal["auto", Precision, "float16_on_gpu"] = "auto"
    """The precision. `auto` is bfloat16 if supported, else float16 on a GPU, float32 on a CPU."""
    attention: Attention = "auto"
    """The attention kernel for padded batches. `auto` is flash-attn if it is usable, else SDPA."""
    quantize: Literal["4bit"] | None = None
    """Set `4bit` to quantize the frozen base weights to NF4 under the LoRA adapter (QLoRA)."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code in the model's repository."""
    hub_kernels: bool = False
    """Let transformers download GPU kernels from the Hub and run them. Qwen3.5 needs them."""

    @field_validator("quantize", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return {"True": "4bit", "4": "4bit", "nf4": "4bit", "False": None}.get(str(value), value)

    @property
    def template_name(self) -> str:
        """What messages call the chat template."""
        return self.chat_template or self.name


class LoraSettings(Described):
    rank: Whole = 16
    """The rank of the LoRA adapter. With 0 there is no adapter, and every weight is trained."""
    alpha: Positive = 32
    """LoRA's scaling factor: the adapter's update is multiplied by alpha / rank."""
    dropout: Annotated[Number, Field(lt=1)] = 0
    """The dropout probability on the adapter's input."""
    modules: Annotated[Names, Field(min_length=1)] = ("all-linear",)
    """The layers to adapt, which may include `experts`, `embed_tokens` and `lm_head`. Names that
    the model lacks are ignored, provided that one matches."""
