"""The files of a champion in the form in which it is handed over: as it is stored, merged, or with
its adapter's layers named as the base model's own class names them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sft_core.base.digests import file_digest, source_version
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.host.child import call_in_child
from sft_core.inference.merging import merged
from sft_core.inference.pool import EnginePool
from sft_core.model.champions import load_champion
from sft_core.model.files import config_files, is_gone, pin_model
from sft_core.model.folder import (
    ADAPTER_CONFIG,
    is_multimodal,
    processor_files,
    without_missing_code,
)
from sft_core.model.spec import ModelSpec
from sft_core.release.export_check import REFERENCE_LOSSES, export_check_work
from sft_core.store import Do, Figures, Home, Part, Work
from sft_core.store.champions import Champion, champion_folder
from sft_core.store.marker import MARKER, Marker
from sft_core.store.models import WEIGHT_FILES, ModelPin
from sft_core.store.outputs import part_of

Files = dict[str, Path | bytes]


class _Renaming(Frozen):
    config: str
    """A digest of the base model's."""
    trust: bool


@dataclass(frozen=True)
class Form:
    home: Home
    track: str
    champion: Champion
    recipe: Recipe
    """Of the run or command that publishes."""
    do: Do

    @property
    def is_merged(self) -> bool:
        return self.recipe.publish.merge and self.champion.recipe.lora.rank > 0

    @property
    def is_adapter(self) -> bool:
        return self.champion.recipe.lora.rank > 0 and not self.is_merged

    @property
    def folder(self) -> Path:
        """Its place beside the stored model, if it differs from that."""
        name = "merged" if self.is_merged else "adapter" if self.renamed else "model"
        return self._stored / name

    @cached_property
    def renamed(self) -> Part | None:
        """The adapter under its new names, if it was trained under a text-only class. Under the
        base model's own class it would do nothing."""
        if not self.is_adapter or is_gone(self._base):
            return None
        base = json.loads(config_files(self._base, with_code=False)[0].read_bytes())
        adapter = json.loads(self.stored_files[ADAPTER_CONFIG].read_bytes())
        trained_as = (adapter.get("auto_mapping") or {}).get("base_model_class")
        if not is_multimodal(base) or trained_as in (base.get("architectures") or ()):
            return None
        trust = self.champion.recipe.model.trust_remote_code
        config = config_files(self._base, with_code=trust)[0]
        version = source_version(("model/saved_lora.py", "model/lora.py"), ("transformers",))
        inputs = {"adapter": part_of(self._stored, self.champion.files, "model")}
        settings = _Renaming(config=file_digest(config), trust=trust)
        work = Work("rename", version, _rename, settings, inputs, {"base": config.parent})
        output = self.do(work)
        return output.part("model", WEIGHT_FILES) if output.figures["renamed"] else None

    @property
    def stored_files(self) -> dict[str, Path]:
        """Not whatever else someone has put into the folder."""
        own = {self._stored / name for name in self.champion.files}
        return {
            name: path for name, path in _listing(self._stored / "model").items() if path in own
        }

    def files(self, check: bool) -> Files:
        """All but the card. With `check`, they are first loaded as anyone else would load them."""
        files, champion, marker = self.stored_files, self.champion, None
        if self.renamed:
            marker = Marker.of(champion, _listing(self.renamed.path).values(), files.values())
            files |= _listing(self.renamed.path)
        if whole := self._checked_and_merged(check and REFERENCE_LOSSES in champion.files):
            files = {name: path for name, path in files.items() if not name.startswith("adapter_")}
            files |= _listing(whole.path)
            marker = Marker.of(champion, files.values())
        changed: Files = {MARKER: marker.model_dump_json(indent=1).encode()} if marker else {}
        if whole:
            changed["config.json"] = without_missing_code(files["config.json"], files)
        if not self.is_adapter:
            files = processor_files(self._base, files["config.json"]) | files
        return {**files, **changed}

    def _checked_and_merged(self, check: bool) -> Part | None:
        if not (check or self.is_merged):
            return None
        champion = self.champion
        model = load_champion(self.home, self.track, champion, self.do, self.recipe.model)
        model = model.but(trained=self.renamed or model.trained)
        spec = ModelSpec.of(self.home, model.scoring_recipe(self.recipe), model)
        with EnginePool() as engines:
            if check:
                exported = part_of(self._stored, champion.files, "model")
                losses = part_of(self._stored, champion.files, REFERENCE_LOSSES)
                self.do(
                    export_check_work(engines, model, spec, exported, losses, not self.is_merged)
                )
            return merged(engines, model, spec, self.do) if self.is_merged else None

    @property
    def _stored(self) -> Path:
        return champion_folder(self.home, self.track, self.champion.id)

    @cached_property
    def _base(self) -> ModelPin:
        has_moved = is_gone(self.champion.base) and Path(self.recipe.model.name).is_dir()
        return pin_model(self.recipe.model) if has_moved else self.champion.base


def _rename(settings: _Renaming, output: Path, adapter: Path, base: Path) -> Figures:
    (folder := output / "model").mkdir()
    paths = (each.absolute() for each in (base, adapter, folder))
    return {"renamed": call_in_child(f"{__name__}:rename_in_child", settings.trust, *paths)}


def rename_in_child(trust: bool, base: Path, adapter: Path, output: Path) -> bool:
    from sft_core.memory.skeleton import skeleton
    from sft_core.model.saved_lora import save_renamed

    return save_renamed(skeleton(base, "float32", trust_remote_code=trust), adapter, output)


def _listing(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
