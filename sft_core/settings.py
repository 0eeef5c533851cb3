"""Every key of a recipe. `docs/settings.md` is generated from these types and docstrings."""

from datetime import datetime
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from sft_core.frozen import Frozen
from sft_core.training import reserved


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding; try cp1252, latin-1 or utf-16") from None
    return name


Number = Annotated[float, BeforeValidator(_no_truth_value), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Values = Annotated[tuple[JsonValue, ...], BeforeValidator(_listed)]

Role = Literal[
    "prompt", "response", "question", "solution", "label", "statement", "choices", "messages",
    "tools",
]  # fmt: skip
FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow"]
Precision = Literal["float32", "bfloat16", "float16"]
Attention = Literal["auto", "sdpa", "eager", "flash_attention_2"]
Balance = Literal["none", "train", "both"]
TrainOn = Literal["all", "response", "choice"]
TooLong = Literal["drop", "cut"]

VERIFIER_PROMPT = """\
## Instruction:
Check the proposed solution to the question below. Go through every step, and say whether \
all of them are correct.

## Question:
{{ question }}

## Proposed Solution:
{{ solution }}"""


class ModelSettings(Frozen):
    name: Name
    """A model on the Hub, or a folder."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub model."""
    chat_template: Name | None = None
    """A Jinja file to use in place of the model's own chat template."""
    dtype: Literal["auto", Precision] = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on a GPU and float32 on a CPU."""
    attention: Attention = "auto"
    """For the plain path. `auto` is flash-attn where it imports and suits the model, else SDPA."""
    quantize: Literal["4bit"] | None = None
    """`4bit` holds the base weights as NF4 under the LoRA (QLoRA)."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""

    @field_validator("quantize", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return {"True": "4bit", "4": "4bit", "nf4": "4bit", "False": None}.get(str(value), value)


class Splits(Frozen):
    train: Name | None = None
    """The split, or path, to train on. By default `train`, or all that has no split's name."""
    validation: Name | None = None
    """The split, or path, to hold out. By default `validation`, where the source has one."""


class DataSettings(Frozen):
    path: Annotated[Names, Field(min_length=1)]
    """A Hub dataset, file, folder, glob or fsspec URL, or a list of them."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset."""
    config: Name | None = None
    """Which configuration of a Hub dataset."""
    splits: Splits = Splits()
    format: FileFormat | None = None
    """The files' format, where their names do not tell."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """The encoding of text files."""
    columns: dict[Role, Name] = {}
    """The column that plays each role, where it is not named after it."""
    where: dict[Name, Values] = {}
    """Keep only rows whose column has one of these values."""
    verdict: bool = False
    """Every response starts with Yes or No, and that is the row's label."""
    prompt_template: str = VERIFIER_PROMPT
    """Jinja over the roles and columns, which makes the prompt of a graded solution."""
    responses: tuple[Name, Name] = (
        "No, I think there might be some mistakes in the proposed solution.",
        "Yes, I'm sure that every step is absolutely correct.",
    )
    """The responses to a wrong and to a right solution. Their first words must differ."""
    strip_thinking: bool = False
    """Remove a solution's own think block."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The share of groups held out, where the source has no validation split."""
    group_by: Annotated[tuple[Name, ...], BeforeValidator(lambda names: _listed(names or []))] = ()
    """The columns whose rows stay on one side of the split. By default, the question."""
    balance: Balance = "none"
    """Which splits are undersampled to equal classes."""
    train_on: TrainOn = "response"
    """What the loss falls on: every token, the assistant's turns, or a choice's first token."""
    allow_control_tokens: bool = False
    """Let a row's text hold tokens such as `<|im_start|>`, with which it can forge a turn."""
    max_length: Annotated[Count, Field(gt=1)] | None = None
    """The longest row, in tokens. The model's own limit always applies."""
    too_long: TooLong = "drop"
    """What becomes of a longer row."""
    max_rejected: Annotated[Number, Field(le=1)] | None = 0.05
    """The share of any one file that may be unusable before the run fails."""
    max_rows: Count | None = None
    """The most rows to train on."""

    @field_validator("responses")
    @classmethod
    def _told_apart(cls, responses: tuple[str, str]) -> tuple[str, str]:
        if len({tuple(response.split()[:1]) for response in responses} - {()}) < 2:
            raise ValueError("should start with different words")
        return responses


class LoraSettings(Frozen):
    rank: Whole = 16
    """0 trains every weight."""
    alpha: Annotated[Number, Field(gt=0)] = 32
    """The update is scaled by alpha / rank."""
    dropout: Annotated[Number, Field(lt=1)] = 0
    """Dropout on the adapter's input."""
    modules: Annotated[Names, Field(min_length=1)] = ("all-linear",)
    """The layers to adapt. Names that the model lacks are passed over, if it has any of them."""


class TrainSettings(Frozen):
    epochs: Annotated[Number, Field(gt=0)] = 1
    """Passes over the training rows."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever `epochs` says."""
    batch_size: Count = 8
    """Examples in one optimizer step, over all processes."""
    micro_batch_size: Count | None = None
    """The most sequences in one forward pass. By default, as many as memory holds."""
    learning_rate: Annotated[Number, Field(gt=0)] = 2e-5
    """The peak learning rate."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """Seeds the adapter, dropout and the order of rows. It never moves the split."""
    adam_8bit: bool = False
    """Use 8-bit AdamW when every weight is trained."""
    save_steps: Count | None = 200
    """Steps between checkpoints."""
    eval_steps: Count | None = None
    """Steps between measurements of the held-out loss."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss. Needs `eval_steps`."""
    processes: Count | None = None
    """DeepSpeed ranks. By default one for each GPU, or one on a CPU."""
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """The ZeRO stage."""
    share_prefixes: bool = True
    """Use the fast path, on which rows that start alike are computed once."""
    report_to: Annotated[
        tuple[Literal["wandb", "tensorboard"], ...],
        BeforeValidator(lambda value: [] if value in (None, "none") else _listed(value)),
    ] = ()
    """Where else to log the training."""
    extra: Annotated[dict[str, JsonValue], AfterValidator(reserved.refuse)] = {}
    """Further arguments of TRL's `SFTConfig`."""
    deepspeed: dict[str, JsonValue] = {}
    """Merged into the DeepSpeed configuration."""


class ValidationSettings(Frozen):
    max_rows: Count | None = None
    """The most held-out rows to score."""


class GateSettings(Frozen):
    tolerance: Number = 0.02
    """How much worse than the champion a model may be: absolute for accuracy, relative for loss."""
    min_groups: Annotated[int, BeforeValidator(lambda value: value or 0), Field(ge=0)] = 30
    """The fewest held-out groups on which a model can be promoted."""


class PublishSettings(Frozen):
    repo_id: Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")] | None = None
    """The Hub repository, as `owner/name`. Without one, a model is promoted locally only."""
    private: bool = True
    """Create the repository as private."""


class Schedule(Frozen):
    cron: str
    """When `sft serve` starts a run by itself."""
    timezone: str = "UTC"
    """An IANA time zone."""

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(f"is not a cron expression such as '0 2 * * *': {error}") from None
        if len(cron.split()) != 5:
            raise ValueError("should have five fields, such as '0 2 * * *'")
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in available_timezones():
            raise ValueError("is not a time zone such as Europe/Paris")
        return zone


class Recipe(Frozen):
    name: Annotated[Name, Field(pattern=r"^\w[\w .-]*$")]
    """Names the deployment and the champion. By default, the file's stem."""
    schedule: Schedule | None = None
    model: ModelSettings
    data: DataSettings
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidationSettings = ValidationSettings()
    gate: GateSettings = GateSettings()
    publish: PublishSettings = PublishSettings()
