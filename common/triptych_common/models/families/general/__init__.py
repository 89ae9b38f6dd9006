"""The media processors of families on the general tower, which count with transformers' own."""

from triptych_common.models.families.general.images import LOW_SIDE, GeneralProcessor, bounded
from triptych_common.models.families.general.video import GeneralVideoProcessor, VideoArguments

__all__ = ["LOW_SIDE", "GeneralProcessor", "GeneralVideoProcessor", "VideoArguments", "bounded"]
