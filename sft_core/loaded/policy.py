"""`Policy`: the model that an RL job trains, as far as its tokenizer and chat template tell."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from os.path import commonprefix
from typing import Any, Self

from tokenizers import Tokenizer

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.base.locations import made_absolute
from sft_core.config.recipe import start_folder
from sft_core.data.example import Message
from sft_core.data.reasoning import Markup
from sft_core.host.child import call_in_child
from sft_core.model.files import fetch_files, pin_files
from sft_core.text import probes
from sft_core.text.chat_template import ChatTemplate
from sft_core.text.dialect import Dialect
from sft_core.text.markup import markup_of
from sft_core.text.profile import Profile

_KEY = "policy"
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")


class Policy:
    def __init__(
        self, profile: Profile, decode: Callable[..., str], options: Mapping[str, Any]
    ) -> None:
        """`options` are the variables that the job gives to the chat template."""
        self.decode = decode
        self.special_tokens = tuple(filter(str.strip, profile.special_tokens))
        self.markup = markup_of(profile, options)
        self.around_question = "", ""
        """What the template writes before and after every user turn."""
        self._template = None
        if profile.chat_template:
            self._template = ChatTemplate(profile, "the policy", options)
            self._dialect = Dialect.of(self._template)
            self.around_question = self._around_question()

    @classmethod
    def named(cls, tokenizer: Any, options: Mapping[str, Any] | None) -> Self | None:
        """The policy that a caller has named, if it has."""
        if not isinstance(options, Mapping | None):
            raise BadInput(f"The policy's options should be a JSON object: {excerpt(options)}")
        if tokenizer is None and options:
            raise BadInput("The options of the policy's chat template need the policy too.")
        return None if tokenizer is None else cls.of(tokenizer, options)

    @classmethod
    def of(cls, tokenizer: Any, options: Mapping[str, Any] | None = None) -> Self:
        """From a tokenizer or processor of transformers, or a model's folder or Hub id."""
        if isinstance(tokenizer, str | PathLike):
            name = made_absolute(fspath(tokenizer), start_folder())
            profile, tokenizer = call_in_child(f"{__name__}:fetch", name)
        elif hasattr(inner := getattr(tokenizer, "tokenizer", tokenizer), "added_tokens_decoder"):
            profile = Profile.of(inner, None)
            if isinstance(template := tokenizer.chat_template, str):  # A processor has its own.
                profile = profile.but(chat_template=template)
            tokenizer = inner
        else:
            raise BadInput(f"policy should be a tokenizer or a model's name: {excerpt(tokenizer)}")
        try:
            return cls(profile, tokenizer.decode, options or {})
        except Unusable as reason:
            raise BadInput(f"The policy's chat template cannot be used: {reason}") from None

    def markup_after(self, messages: Sequence[Message]) -> Markup:
        """A system turn may switch reasoning on or off, so each prompt is rendered."""
        prompt = self._prompt(messages)
        return self.markup.after(prompt) if prompt else self.markup

    def _prompt(self, messages: Sequence[Message]) -> str:
        if not self._template:
            return ""
        try:
            turns = list(map(self._dialect.adapt, messages))
            return self._template.render(turns, add_generation_prompt=True)
        except Unusable:
            return ""

    def _around_question(self) -> tuple[str, str]:
        system = {"role": "system", "content": probes.ANSWER}
        histories: tuple[list[Message], ...] = ([], [system], [probes.ASKED, probes.ANSWERED])
        prompts = (self._prompt([*history, probes.ASKED]) for history in histories)
        parts = [each.rpartition(probes.QUESTION) for each in prompts if probes.QUESTION in each]
        if len(parts) > 1 and parts[1][0].rstrip().endswith(probes.ANSWER):
            del parts[1]  # This template puts the system turn inside the user's.
        answered = self._dialect.probe(self._template, probes.ANSWERED) if self._template else ""
        before = commonprefix([each[0][::-1] for each in parts])[::-1]
        after = commonprefix([*(each[2] for each in parts), answered.partition(probes.QUESTION)[2]])
        return before.strip(" "), after.rstrip()


def trainer_in(arguments: Mapping[str, Any]) -> Any:
    """The TRL trainer that passed these to a reward function, if one did. TRL passes no tokenizer,
    but its `log_metric` is a method of the trainer."""
    trainer = getattr(arguments.get("log_metric"), "__self__", None)
    return trainer if hasattr(trainer, "processing_class") else None


def fetch(name: str) -> tuple[Profile, Tokenizer]:
    """For a child process, since it configures the Hub's client and imports transformers."""
    from transformers import AutoTokenizer

    pin = pin_files(_KEY, name, None, "tokenizer_config.json")
    folder = fetch_files(_KEY, pin, _TOKENIZER_FILES)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise BadInput(f"{_KEY}: the tokenizer of {name} does not load: {error}") from None
    return Profile.of(tokenizer, None), tokenizer.backend_tokenizer
