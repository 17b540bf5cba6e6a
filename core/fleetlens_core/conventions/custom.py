"""The dialect that the settings describe."""

from fleetlens_core.conventions.convention import Dialect, Fact
from fleetlens_core.model.step import StepKind
from fleetlens_core.settings import Settings


def custom_dialect(settings: Settings) -> Dialect:
    named = settings.attributes.model_dump(exclude={"kinds"}, exclude_none=True)
    return Dialect(
        name="custom",
        kinds={
            key: {value.lower(): StepKind(kind) for value, kind in kinds.items()}
            for key, kinds in settings.attributes.kinds.items()
        },
        facts={Fact(fact): (key,) for fact, key in named.items()},
        labels={name: (key,) for name, key in settings.dimensions.items()},
    )
