"""transformers' own processors for a checkpoint. They need no torchvision, and run no code from the checkpoint.

transformers is imported within the functions, so that the commands start without it.
"""

import inspect
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint


def load_pretrained(checkpoint: Checkpoint, part: str = "processor") -> Any:
    """Its `image_processor`, `feature_extractor` or `tokenizer`, or the whole `processor`. Raises StartupError.

    The whole has no video processor, since each of those needs torchvision.
    """
    try:
        return _load(checkpoint, part)
    except Exception as error:  # Its loaders raise errors of many kinds.
        cause = " ".join(str(error).split())[:300]
        raise StartupError(f"cannot load the {part.replace('_', ' ')} of {checkpoint.name}: {cause}") from None


def _load(checkpoint: Checkpoint, part: str) -> Any:
    import transformers

    # Older versions hide this name at their top unless torchvision is there.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    match part:
        case "image_processor":
            return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
        case "feature_extractor":
            return transformers.AutoFeatureExtractor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        case "tokenizer":
            return transformers.AutoTokenizer.from_pretrained(
                checkpoint.folder, mistral_format=False, trust_remote_code=False
            )
        case "processor":
            return _whole_processor(checkpoint)
    return None


def _whole_processor(checkpoint: Checkpoint) -> Any:
    import transformers
    from transformers.models.auto import processing_auto

    stored = checkpoint.read_json("processor_config.json")
    name = stored.get("processor_class") or checkpoint.read_json("preprocessor_config.json").get("processor_class")
    usual: Any = processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
    whole = getattr(transformers, name or usual[checkpoint.config["model_type"]])
    options = {key: stored[key] for key in inspect.signature(whole.__init__).parameters if key in stored}
    parts = {part: _load(checkpoint, part) for part in whole.get_attributes()}
    without_video = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return without_video(**options | parts)
