"""What is known about a model, over and above the bundled price list."""

from pydantic import NonNegativeFloat, PositiveInt

from fleetlens_core.settings.section import Section


class ModelSettings(Section):
    context_window: PositiveInt | None = None
    """Tokens that one call can hold. The output that a call reserves is taken off it."""
    input_price: NonNegativeFloat | None = None
    """US dollars per million input tokens."""
    output_price: NonNegativeFloat | None = None
    """US dollars per million output tokens."""
    cache_read_price: NonNegativeFloat | None = None
    """US dollars per million input tokens read from the cache. Null: `input_price`."""
    cache_write_price: NonNegativeFloat | None = None
    """US dollars per million input tokens written to the cache. Null: `input_price`."""
