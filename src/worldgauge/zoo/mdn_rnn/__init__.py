"""Ha and Schmidhuber's World Models (2018): a VAE, an MDN-RNN, and a linear controller evolved in the dream."""

from worldgauge.zoo.mdn_rnn.config import Config
from worldgauge.zoo.mdn_rnn.model import Model
from worldgauge.zoo.mdn_rnn.training import dream_scores, train, with_new_controller

__all__ = ["Config", "Model", "dream_scores", "train", "with_new_controller"]
