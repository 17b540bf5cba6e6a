"""Statistical methods on arrays. Nothing here knows about runs, settings or the store.

The modules are independent of each other:

- `intervals.py`: confidence intervals for a mean.
- `regression.py`: the ridge regression that predicts a run's metric from its dimensions.
- `sequential.py`: tests that stay valid when they are repeated as data arrives.
- `stratified.py`: the difference between two groups, adjusted for what else differs.

A `bounded` argument is True for values from 0 to 1, whose variance depends on their mean.

Write `import scipy` and then `scipy.special.expit(...)`, not `from scipy.special import expit`. SciPy then
loads a submodule only when it is first used, which saves a small `fleetlens analyze` a quarter of a second.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Mask = NDArray[np.bool_]
