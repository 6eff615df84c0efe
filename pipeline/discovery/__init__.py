"""Finding a participant's scans in a BIDS directory, and deciding which of them belong together."""

from brainbraid.pipeline.discovery.acquisitions import Acquisition
from brainbraid.pipeline.discovery.filters import read_filters
from brainbraid.pipeline.discovery.search import find_acquisitions, list_participants
from brainbraid.pipeline.discovery.visits import nearest_t1w

__all__ = ["Acquisition", "find_acquisitions", "list_participants", "nearest_t1w", "read_filters"]
