import pytest

from sft_core.model.files import pin_model, tokenizer_work
from sft_core.model.spec import ModelSpec, numerics_for, runtime_for
from tests.support.pipeline import recipe_of


@pytest.fixture(scope="module")
def spec(home, model_folder):
    recipe = recipe_of("chat", model_folder(), "demo:conversations", model={"dtype": "float32"})
    tokenizer = tokenizer_work(recipe.model, pin_model(recipe.model), None).do(home)
    return ModelSpec(
        numerics=numerics_for(recipe),
        runtime=runtime_for(home, recipe),
        weights=model_folder(),
        tokenizer=tokenizer.folder / "tokenizer",
    )
