from tests.core.serving.conftest import in_process, new_stable  # noqa: F401
