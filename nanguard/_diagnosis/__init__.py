"""Finds the sample, module, op and source line behind a bad step."""

from nanguard._diagnosis.batch import loss_in as loss_in
from nanguard._diagnosis.deliveries import Loaders as Loaders
from nanguard._diagnosis.diagnoser import Diagnoser as Diagnoser
from nanguard._diagnosis.evaluation import Evaluations as Evaluations
from nanguard._diagnosis.sandbox import is_replaying as is_replaying
