"""Whether a model fits this machine."""

from triptych_common.errors import StartupError
from triptych_common.settings import LlmSettings
from triptych_llm.ranks.placement import CPU, card_number
from triptych_llm.serving.capacity.planning.advice import amount, shortage
from triptych_llm.serving.capacity.planning.deployment import Deployment
from triptych_llm.serving.capacity.planning.machine import Machine
from triptych_llm.serving.capacity.planning.memory import Hardware, MemoryPlan
from triptych_llm.serving.capacity.planning.model import ModelOutline
from triptych_llm.serving.capacity.planning.plan import planned_context
from triptych_llm.serving.capacity.planning.preflight import check_deployments


def describe_fit(model: ModelOutline, settings: LlmSettings, encoder_device: str, machine: Machine) -> str:
    """Raises StartupError if `triptych serve` would refuse the launch, or `triptych plan` finds it too tight."""
    check_deployments([Deployment(settings, model.checkpoint, encoder_device)], machine)
    moved_encoder = None if encoder_device == settings.device else encoder_device
    hardware = Hardware(encoder_device=moved_encoder)
    if card := next((device for device in (settings.device, encoder_device) if device != CPU), None):
        gpu = machine.gpus[card_number(card)]
        hardware = Hardware(gpu.memory_bytes, gpu.name, gpu.capability, moved_encoder)
    memory = MemoryPlan(model, settings, hardware)
    if message := shortage(memory):
        raise StartupError(message)
    return (
        f"it fits: {amount(memory.fullest.weight_bytes)} of weights and {amount(memory.kv_bytes)} of KV cache "
        f"on the fullest device, with a context of {planned_context(memory)} tokens"
    )
