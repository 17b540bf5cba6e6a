"""The base of every body that the API takes or gives."""

from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """A field's docstring is its description in the OpenAPI schema."""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid")
