from worldgauge.checks.check import Check
from worldgauge.checks.results import Outcome

CHECK = Check(
    "utility",
    (),
    {},
    lambda study: "It is not built yet.",
    lambda study: [],
    lambda study, gathered: Outcome(),
)
