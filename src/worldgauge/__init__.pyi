from . import metrics as metrics
from . import stats as stats
from .data.episodes import Episode as Episode
from .data.episodes import Episodes as Episodes
from .data.loading import load_episodes as load_episodes
from .distributions import Bernoulli as Bernoulli
from .distributions import Categorical as Categorical
from .distributions import Concat as Concat
from .distributions import Distribution as Distribution
from .distributions import Mixture as Mixture
from .distributions import MultivariateNormal as MultivariateNormal
from .distributions import Normal as Normal
from .distributions import Samples as Samples
from .distributions import TwoHot as TwoHot
from .envs.collecting import collect as collect
from .errors import DataError as DataError
from .errors import ModelError as ModelError
from .errors import WorldgaugeError as WorldgaugeError
from .evaluation import evaluate as evaluate
from .models.protocol import Prediction as Prediction
from .models.protocol import WorldModel as WorldModel
from .models.step import from_step as from_step
from .report.report import Report as Report
from .report.storage import load_report as load_report
from .rollout.conformance import check_model as check_model
from .stats.estimate import Estimate as Estimate

__version__: str
