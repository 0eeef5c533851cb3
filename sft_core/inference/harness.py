"""The only module that imports `lm-eval`. It runs in a replica, or in another child process."""

import json
import re
from collections.abc import Iterator
from contextlib import chdir, nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from lm_eval import simple_evaluate
from lm_eval.api.metrics import mean
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.manager import TaskManager, load_yaml
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, StoppingCriteria

from sft_core.base.digests import file_digest
from sft_core.base.errors import BadInput, Unavailable, did_you_mean, excerpt
from sft_core.config.settings.validation import BenchmarkSettings
from sft_core.host.watchdog import heartbeat
from sft_core.inference.interface import Results, TaskMetric, TaskPin
from sft_core.inference.sampler import CacheRoom
from sft_core.model.out_of_memory import halving_on_oom
from sft_core.model.spec import ModelSpec
from sft_core.operations.progress import Meter

# The harness finds a GPU's batch size by running out of memory, which on a CPU is fatal.
_CPU_BATCH = 8
_GPU_ANSWERS = 128
# Any other option of a task may count a row's padding, as a repetition penalty or max_length does.
_BLIND_TO_PADDING = {
    *("until", "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"),
    *("do_sample", "temperature", "top_p", "top_k", "min_p"),
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class _Loaded(NamedTuple):
    name: str
    whole: Any
    """The task, or the group."""
    tasks: dict[str, Any]
    groups: dict[str, Any]
    manager: Any


def pin_tasks(benchmarks: dict[str, BenchmarkSettings]) -> dict[str, TaskPin]:
    pins = {}
    for name, settings in benchmarks.items():
        loaded = _load(name, settings)
        pins[name] = _pin(loaded, settings)
        _try_a_prompt(name, loaded, settings)
    return pins


def run_benchmark(
    model: Any,
    spec: ModelSpec,
    settings: BenchmarkSettings,
    digest: str,
    template_options: dict[str, Any],
    name: str,
    who: str,
) -> Results:
    """`digest` is that of the task's pin. `name` and `who` are the benchmark and the model, for
    messages."""
    loaded = _load(name, settings)
    if _digest(loaded, settings) != digest:
        raise BadInput(
            f"validation.benchmarks.{name}: the task, its data or lm-eval has changed since "
            "the run began. Start a new run, which finds the training cached."
        )
    tokenizer = AutoTokenizer.from_pretrained(
        spec.tokenizer, trust_remote_code=spec.runtime.trust_remote_code
    )
    if settings.chat_template and not tokenizer.chat_template:
        raise BadInput(f"validation.benchmarks.{name}.chat_template: {who} has none.")
    wrapped = BatchedModel(model, spec, tokenizer, dict(template_options))
    wrapped.set_cache_hook(_ProgressHook(f"Running {name} on {who}", loaded))
    with model.register_forward_hook(lambda *_: heartbeat()):
        found = simple_evaluate(
            wrapped,
            tasks=[loaded.whole],
            task_manager=loaded.manager,
            num_fewshot=settings.shots,
            limit=settings.max_rows,
            apply_chat_template=settings.chat_template,
            bootstrap_iters=0,
        )
    return Results(measures=dict(_measures(loaded, found)))


class BatchedModel(HFLM):
    """The harness's wrapper of a model, which writes many answers at once, each as it would alone.

    The harness's own sizes that batch for the logits of the model's whole context, which on a GPU
    leaves one row. In a larger one, a row writes on until all have met the same stop string, and
    if its own was a special token, what follows stays in its answer."""

    def __init__(
        self, model: Any, spec: ModelSpec, tokenizer: Any, template_options: dict[str, Any]
    ) -> None:
        cuda, rows = spec.runtime.cuda, spec.runtime.micro_batch_size
        super().__init__(
            model,
            tokenizer=tokenizer,
            backend="causal",
            softmax_dtype="float32",
            batch_size=rows or ("auto" if cuda else _CPU_BATCH),
            chat_template_args=template_options,
        )
        self._most_answers = rows or (_GPU_ANSWERS if cuda else _CPU_BATCH)
        self._cache = CacheRoom(model, spec)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        can_pad = all(each.args[1].keys() <= _BLIND_TO_PADDING for each in requests)
        for_likelihoods: int | str = self.batch_size
        self.batch_size_per_gpu: int | str = self._most_answers if can_pad else 1
        try:
            return super().generate_until(requests, disable_tqdm)
        finally:
            self.batch_size_per_gpu = for_likelihoods

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        if len(context) == 1:
            return super()._model_generate(context, max_length, stop, **options)
        mask, room = options.pop("attention_mask"), max_length - context.shape[1]
        padding = self.tokenizer.pad_token_id
        if not options["do_sample"]:
            options.pop("temperature", None)

        def answer(rows: list[int]) -> list[Tensor]:
            width = int(mask[rows].sum(1).max())
            ends = _RowEnds(self.tokenizer, stop, width)
            written = self.model.generate(
                input_ids=context[rows, -width:],
                attention_mask=mask[rows, -width:],
                max_new_tokens=room,
                stopping_criteria=[ends],
                pad_token_id=padding,
                use_cache=True,
                **options,
            )
            return [ids[width : ends.places.get(row)] for row, ids in enumerate(written)]

        batches = torch.arange(len(context)).split(self._cache.rows_of(max_length))
        answers = [ids for rows in batches for ids in halving_on_oom(answer, rows.tolist())]
        return torch.cat([context, pad_sequence(answers, True, padding)], dim=1)


class _RowEnds(StoppingCriteria):
    """Ends each row at the first stop string that it writes after the column `start`."""

    def __init__(self, tokenizer: Any, stops: list[str], start: int) -> None:
        self._tokenizer, self._stops, self._start = tokenizer, stops, start
        self._longest = max(len(stop.encode()) for stop in stops)
        self.places: dict[int, int] = {}
        """The length at which each row ended, if it has."""

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        tails = input_ids[:, self._start :][:, -self._longest - 1 :].tolist()
        for row, tail in enumerate(tails):
            if row not in self.places:
                text = self._tokenizer.decode(tail)
                if any(stop in text for stop in self._stops):
                    self.places[row] = input_ids.shape[1]
        return input_ids.new_tensor([row in self.places for row in range(len(tails))]).bool()


class _ProgressHook:
    """In place of the harness's cache, which is told of each request as it is answered."""

    def __init__(self, what: str, loaded: _Loaded) -> None:
        self._what, self._tasks, self._done = what, loaded.tasks.values(), 0

    def add_partial(self, *_: object) -> None:
        if not self._done:  # The requests exist only now.
            total = sum(each.repeats for task in self._tasks for each in task.instances)
            self._meter, self._total = Meter(self._what, total), total
        self._done += 1
        self._meter.update(min(self._done, self._total))


@cache
def _built_in_tasks() -> Any:
    return TaskManager()


def _finder_of(file: Path) -> tuple[Any, str]:
    """A manager, and what to ask it for. It cannot load a group by its path, only by its name."""
    config = load_yaml(file, resolve_func=False)
    if "group" not in config:
        return TaskManager(include_defaults=False), str(file)
    # Indexing the built-in tasks takes seconds, and members that are written out need none.
    is_written_out = all(isinstance(it, dict) and "dataset_path" in it for it in config["task"])
    manager = TaskManager(include_path=file.parent, include_defaults=not is_written_out)
    return manager, config["group"]


def _load(name: str, settings: BenchmarkSettings) -> _Loaded:
    key, task = f"validation.benchmarks.{name}", settings.task
    if settings.is_file and not Path(task).is_file():
        raise BadInput(f"{key}: there is no file {task}.")
    if not settings.is_file and task not in (known := _built_in_tasks().all_tasks):
        raise BadInput(f"{key}: lm-eval has no task {task!r}. {did_you_mean(task, known)}")
    try:
        manager, spec = _finder_of(Path(task)) if settings.is_file else (_built_in_tasks(), task)
        with chdir(Path(task).parent) if settings.is_file else nullcontext():
            found = manager.load([spec])
    except ConnectionError as error:
        raise Unavailable(f"{key}: the data of {task} cannot be fetched: {error}") from None
    except Exception as error:  # A task is a program, and may raise anything.
        raise BadInput(f"{key}: lm-eval cannot load {task}: {excerpt(error, 300)}") from None
    tasks, groups = found["tasks"], found["groups"]
    own_name, whole = next(iter((groups or tasks).items()))
    if not (whole.aggregate_metric_list if groups else len(tasks) == 1):
        raise BadInput(f"{key}: {task} has no figure of its own. Name its tasks: {[*tasks][:20]}.")
    if any(each.config.unsafe_code for each in tasks.values()):
        raise BadInput(f"{key}: {task} runs code that the model writes, which sft does not do.")
    return _Loaded(own_name, whole, tasks, groups, manager)


def _try_a_prompt(name: str, loaded: _Loaded, settings: BenchmarkSettings) -> None:
    for task in loaded.tasks.values():
        shots = task.config.num_fewshot if settings.shots is None else settings.shots
        try:
            task.set_config("num_fewshot", shots or 0)
            task.set_fewshot_seed(0)
            task.build_all_requests(limit=1)
        except Exception as error:
            raise BadInput(
                f"validation.benchmarks.{name}: lm-eval cannot write a prompt for "
                f"{task.task_name} with {shots or 0:,} shots: {excerpt(error, 300)}"
            ) from None


def _pin(loaded: _Loaded, settings: BenchmarkSettings) -> TaskPin:
    # A group lists those of its tasks' metrics that it has too.
    of_group = {it.metric: it for it in getattr(loaded.whole, "aggregate_metric_list", ())}
    metrics: dict[str, bool] = {}
    for task in loaded.tasks.values():
        ways = [each["name"] for each in task.config.filter_list or [{"name": "none"}]]
        for metric, aggregation in task.aggregation().items():
            if metric in of_group or not of_group:
                is_pooled = not of_group or of_group[metric].weight_by_size
                is_mean = is_pooled and aggregation is mean
                metrics |= {_name(metric, way): is_mean for way in ways}
    return TaskPin(digest=_digest(loaded, settings), metrics=metrics)


def _digest(loaded: _Loaded, settings: BenchmarkSettings) -> str:
    digest = xxhash.xxh3_128(version("lm-eval").encode())
    # The documents stand for the data's place, so that a project may move.
    placeless = {"dataset_kwargs": None, "metadata": None}
    configs = [task.dump_config() | placeless for task in loaded.tasks.values()]
    configs += [[it.child_names, it.aggregate_metric_list] for it in loaded.groups.values()]
    digest.update(_ADDRESS.sub("", json.dumps(configs, default=str)).encode())
    for split in (split for task in loaded.tasks.values() for split in task.dataset.values()):
        for document in split:
            digest.update(json.dumps(document, default=str).encode())
    for code in sorted(Path(settings.task).parent.glob("*.py")) if settings.is_file else ():
        if f"{code.stem}." in Path(settings.task).read_text("utf-8-sig"):
            digest.update(file_digest(code).encode())
    return digest.hexdigest()


def _measures(loaded: _Loaded, found: dict[str, Any]) -> Iterator[tuple[str, TaskMetric]]:
    samples = [each for name in loaded.tasks for each in found["samples"][name]]
    directions = found["higher_is_better"].get(loaded.name, {})
    for key, value in found["results"][loaded.name].items():
        metric, _, way = key.partition(",")
        if not way or metric.endswith("_stderr") or not np.isfinite(value):
            continue
        values = [each.get(metric) for each in samples if each["filter"] == way]
        is_share = all(
            isinstance(v, int | float | np.number | np.bool_) and 0 <= v <= 1 for v in values
        )
        is_mean = is_share and len(values) > 1 and np.isclose(np.mean(values), value)
        yield _name(metric, way), TaskMetric(
            value=value,
            higher_is_better=directions.get(metric) is not False,
            by_document=list(map(float, values)) if is_mean else None,
        )  # fmt: skip


def _name(metric: str, way: str) -> str:
    """`way` is the harness's filter: how an answer is found in a response."""
    return re.sub(r"\W+", "_", metric if way == "none" else f"{metric}_{way}")
