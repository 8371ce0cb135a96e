"""`tandem check`: the data, the prompts and the rewards, tried with no model weights."""

from shared.config import Config
from tandem.check.base import Check
from tandem.check.demonstrations import DemonstrationCheck
from tandem.check.images import ImageCheck
from tandem.check.text import TextCheck


def check_for(config: Config) -> type[Check]:
    return ImageCheck if config.diffusion else TextCheck if config.uses_servers else DemonstrationCheck
