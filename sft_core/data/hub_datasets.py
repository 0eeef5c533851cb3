"""Datasets on the Hub. `datasets` says which files make a split; our own readers read them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, hf_hub_download

from sft_core.base.errors import BadInput
from sft_core.remote import hub


def commit_of(repo_id: str, revision: str | None) -> str:
    with hub.reading("data.path", repo_id):
        return str(HfApi().dataset_info(repo_id, revision=revision or "main").sha)


def files_by_split(repo_id: str, commit: str, config: str | None) -> dict[str, list[str]]:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask the viewer for sizes we never use.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report the dataset's name.
    try:
        # After any error `datasets` falls back to any cached version, so it gets an empty cache.
        with TemporaryDirectory() as empty, hub.reading("data.path", repo_id):
            builder = datasets.load_dataset_builder(
                repo_id, config, revision=commit, cache_dir=empty
            )
    except ValueError as error:
        raise BadInput(f"data.config of {repo_id}: {error}") from None
    except (FileNotFoundError, RuntimeError) as error:
        raise BadInput(f"data.path: {repo_id} holds no data files: {error}") from None
    splits = builder.config.data_files.items()
    return {str(name): [url.partition(f"@{commit}/")[2] for url in urls] for name, urls in splits}


def download(repo_id: str, commit: str, file: str) -> Path:
    with hub.reading("data.path", repo_id):
        return Path(hf_hub_download(repo_id, file, repo_type="dataset", revision=commit))
