"""Every key of a recipe. `docs/settings.md` is generated from these types and docstrings."""

from datetime import datetime
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from sft_core.base.frozen import Frozen
from sft_core.config import trainer_arguments as reserved


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _unless_null(entries: Any) -> Any:
    if not isinstance(entries, dict):
        return {} if entries is None else entries
    return {key: value for key, value in entries.items() if value is not None}


def _dotted(entries: Any) -> Any:
    """`--set gate.min.hard.accuracy=0.7` arrives nested."""
    if not isinstance(entries, dict):
        return entries
    flat: dict[Any, Any] = {}
    for key, value in entries.items():
        inner = value if isinstance(value, dict) else {None: value}
        flat |= {key if name is None else f"{key}.{name}": each for name, each in inner.items()}
    return flat


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding; try cp1252, latin-1 or utf-16") from None
    return name


def checked_template_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"cannot set {name}, which comes from each row")
    return options


Number = Annotated[float, BeforeValidator(_no_truth_value), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Devices = Annotated[
    tuple[Whole, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else _listed(value)),
    AfterValidator(lambda devices: tuple(dict.fromkeys(devices))),
]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Values = Annotated[tuple[JsonValue, ...], BeforeValidator(_listed)]

Encoding = Annotated[str, AfterValidator(_known_encoding)]
Limits = Annotated[
    dict[str, Annotated[float, BeforeValidator(_no_truth_value), Field(allow_inf_nan=False)]],
    BeforeValidator(lambda limits: _unless_null(_dotted(limits))),
]

Role = Literal[
    "prompt", "response", "question", "solution", "label", "statement", "choices", "messages",
    "tools", "text",
]  # fmt: skip
FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow"]
Precision = Literal["float32", "bfloat16", "float16"]
Attention = Literal["auto", "sdpa", "eager", "flash_attention_2"]
Balance = Literal["none", "train", "both"]
TrainOn = Literal["all", "response", "choice"]
TooLong = Literal["drop", "cut"]

CHAMPION = "champion"
WEBHOOK_VARIABLE = "SFT_WEBHOOK_URL"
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
    template_options: Annotated[
        dict[str, JsonValue],
        BeforeValidator(_unless_null),
        AfterValidator(checked_template_options),
    ] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    dtype: Literal["auto", Precision] = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on a GPU and float32 on a CPU."""
    attention: Attention = "auto"
    """For the plain path. `auto` is flash-attn where it imports and suits the model, else SDPA."""
    quantize: Literal["4bit"] | None = None
    """`4bit` holds the base weights as NF4 under the LoRA (QLoRA)."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""
    hub_kernels: bool = False
    """Let transformers download GPU kernels from the Hub and run them. Qwen3.5 needs them."""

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
    encoding: Encoding = "utf-8"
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
    fold_system: bool = False
    """Make each system turn the start of the next user turn, for a template that has none."""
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
    alpha: Positive = 32
    """The update is scaled by alpha / rank."""
    dropout: Annotated[Number, Field(lt=1)] = 0
    """Dropout on the adapter's input."""
    modules: Annotated[Names, Field(min_length=1)] = ("all-linear",)
    """The layers to adapt. Names that the model lacks are passed over, if it has any of them."""


class TrainSettings(Frozen):
    epochs: Positive = 1
    """Passes over the training rows."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever `epochs` says."""
    batch_size: Count = 8
    """Examples in one optimizer step, over all processes."""
    micro_batch_size: Count | None = None
    """The most sequences in one forward pass. By default, as many as memory holds."""
    learning_rate: Positive = 2e-5
    """The peak learning rate."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """Seeds the adapter, dropout and the order of rows. It never moves the split."""
    adam_8bit: bool = False
    """Use 8-bit AdamW when every weight is trained."""
    save_steps: Count | None = 200
    """Steps between checkpoints."""
    save_minutes: Positive | None = 15
    """The longest time between checkpoints."""
    stall_minutes: Positive | None = 30
    """A worker that makes no progress for this long is killed, and the step resumes."""
    init_from: Name | None = None
    """Go on from `champion`, or from an adapter in a folder or on the Hub."""
    eval_steps: Count | None = None
    """Steps between measurements of the held-out loss."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss. Needs `eval_steps`."""
    processes: Count | None = None
    """DeepSpeed ranks. By default one for each device, or one on a CPU."""
    devices: Devices | None = None
    """The GPUs that the run may use, as nvidia-smi numbers them. By default, all visible ones."""
    hostfile: Name | None = None
    """A DeepSpeed hostfile, to train on several nodes."""
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """The ZeRO stage."""
    offload: bool = False
    """Keep the optimizer's state, and at stage 3 the weights too, in the CPU's memory."""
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

    @field_validator("offload", mode="before")
    @classmethod
    def _as_deepspeed_says_it(cls, value: Any) -> Any:
        return {"cpu": True, "none": False, "None": False}.get(str(value), value)


class Slicing(Frozen):
    column: Name | None = None
    label: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_the_column(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"column": value}


class Source(Frozen):
    path: Annotated[Names, Field(min_length=1)]
    """A Hub dataset, file, folder, glob or fsspec URL, or a list of them."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset."""
    config: Name | None = None
    """Which configuration of a Hub dataset."""
    split: Name | None = None
    """Which split. By default the validation split, or else the only one."""
    format: FileFormat | None = None
    """The files' format, where their names do not tell."""
    encoding: Encoding = "utf-8"
    """The encoding of text files."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value

    def in_place_of(self, data: DataSettings) -> DataSettings:
        own = {name: value for name, value in self if name in Source.model_fields}
        return data.but(splits=Splits(train=own.pop("split")), where={}, **own)


class SetSource(Source):
    columns: dict[Role, Name] | None = None
    """As `data.columns`, which is the default."""
    where: dict[Name, Values] = {}
    """As `data.where`, which does not apply here."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        columns = data.columns if self.columns is None else self.columns
        return super().in_place_of(data).but(columns=columns, where=self.where)


class ReasoningSettings(Source):
    columns: dict[Literal["question", "answer"], Name] = {}
    """The columns of the `question` and the `answer`, where they have other names."""
    max_rows: Count | None = None
    """The most problems to solve."""
    samples: Count = 1
    """Solutions to each problem."""
    instruction: str = "\nPlease reason step by step, and put your final answer within \\boxed{}."
    """Follows the question."""
    temperature: Number = 0.6
    """0 is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 0.95
    """For nucleus sampling."""
    max_tokens: Count = 16384
    """A solution that reaches this is cut off."""
    stop: Names = ("\n</think>",)
    """Generation ends at any of these."""
    serve: Name | None = None
    """Starts an OpenAI-compatible server to generate through, given {model}, {port} and {gpus}."""
    endpoint: Annotated[str, Field(pattern=r"^https?://[^@]+$")] | None = None
    """Or through one that is running, and loads the folder that a request names."""


class ValidationSettings(Frozen):
    max_rows: Count | None = None
    """The most held-out rows to score, and the most of each set."""
    slice_by: Annotated[tuple[Slicing, ...], BeforeValidator(lambda by: _listed(by or []))] = ()
    """Columns to break the metrics down by. `{column: …, label: …}` scores against other labels."""
    sets: Annotated[
        dict[Annotated[Name, Field(pattern=r"^\w[\w-]*$")], SetSource],
        BeforeValidator(_unless_null),
    ] = {}
    """Further rows to score, by name: a path, or settings as for `validation.reasoning`."""
    reasoning: ReasoningSettings | None = None


class GateSettings(Frozen):
    tolerance: Number = 0.02
    """How much worse than the champion a model may be: absolute for accuracy, relative for loss."""
    min_groups: Annotated[int, BeforeValidator(lambda value: value or 0), Field(ge=0)] = 30
    """The fewest held-out groups on which a model can be promoted."""
    min: Limits = {}
    """The least that each of these metrics may be, such as `{recall_0: 0.8, hard.auroc: 0.7}`."""
    max: Limits = {}
    """The most that each may be."""


class PublishSettings(Frozen):
    repo_id: Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")] | None = None
    """The Hub repository, as `owner/name`. Without one, a model is promoted locally only."""
    private: bool = True
    """Create the repository as private, and refuse a first upload to a public one."""
    license: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """The card's licence, as the Hub names it, such as `apache-2.0`. By default, the one it has."""
    merge: bool = False
    """Upload the base model with the adapter merged into it."""


class NotifySettings(Frozen):
    webhook_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = WEBHOOK_VARIABLE
    """The environment variable that holds the webhook's URL."""


class KeepSettings(Frozen):
    runs: Count | None = 3
    """How many different recent runs keep their outputs and checkpoints."""
    days: Positive | None = 30
    """For how long they do."""
    champions: Whole | None = 3
    """How many champions before the current one stay, to be rolled back to."""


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
    notify: NotifySettings = NotifySettings()
    keep: KeepSettings = KeepSettings()
